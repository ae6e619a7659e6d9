// Memory that a client shares with a server on its host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "base/system/descriptor.h"

namespace gradpool::wire {

// A mapping of a memfd. It has no name anywhere, so it is gone once no process maps it.
class Segment {
 public:
  // For a client: zeros, with every page allocated.
  static absl::StatusOr<std::unique_ptr<Segment>> Create(uint64_t size);
  // For a server. Null unless the file is memory that can never be taken away, since a read of it
  // would then crash, and has all its pages, which the server would otherwise pay for.
  static std::unique_ptr<Segment> Accept(const Descriptor& file);

  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  std::byte* data() const { return data_; }
  uint64_t size() const { return size_; }
  // Only the first server to accept a segment can write to it.
  bool is_writable() const { return is_writable_; }

  // ---- For one that was created. Its address and its contents stay. ----

  // Random. 0 once it is shared no more.
  uint64_t id() const { return id_; }
  const Descriptor& file() const { return file_; }

  // Keeps later writes of this process from all others, and loses none that another thread is
  // making. Safe in a forked child.
  void MakePrivate();

 private:
  Segment(void* data, uint64_t size) : data_(static_cast<std::byte*>(data)), size_(size) {}

  std::byte* const data_;
  const uint64_t size_;
  bool is_writable_ = true;
  uint64_t id_ = 0;
  Descriptor file_;
};

}  // namespace gradpool::wire
