// Shared memory that the caller's tensors lie in: gradient buffers, and results.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "base/threads/mutex.h"
#include "client/segment_pool.h"

namespace gradpool::client {

// A segment that the caller writes gradients into. Thread-safe.
class SharedBuffer {
 public:
  // Null if no more can be had.
  static std::shared_ptr<SharedBuffer> Create(uint64_t bytes);
  // The one that has the byte at `data`, or null.
  static std::shared_ptr<SharedBuffer> Holding(const std::byte* data);
  ~SharedBuffer();

  std::byte* data() const { return segment_->data(); }
  bool Has(const std::byte* begin, uint64_t bytes) const;

  // The id under which the pool's server has it, or 0 if it cannot.
  uint64_t AttachTo(const std::shared_ptr<SegmentPool>& pool);
  // Leaves the present contents to a server that may yet read them. It is plain memory from now on.
  void StopSharing();

 private:
  explicit SharedBuffer(std::unique_ptr<wire::Segment> segment) : segment_(std::move(segment)) {}
  void DetachFromAll() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::unique_ptr<wire::Segment> segment_;
  Mutex mu_;
  std::vector<std::weak_ptr<SegmentPool>> pools_ ABSL_GUARDED_BY(mu_);
};

// Gives the caller a segment that a response has been written to. It behaves as private memory
// would: after a fork, neither process sees what the other does with it.
std::shared_ptr<std::byte> HandOver(std::shared_ptr<SegmentPool::Rental> inbox);

}  // namespace gradpool::client
