#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace gradpool::server {

// A JSON array on disk that is whole after each append, so that it can be read at any time and
// after a crash. Not thread-safe.
class TimelineFile {
 public:
  // An earlier timeline at `path` becomes `path`.1. Fails if anything else is there, or if another
  // server is writing it.
  static absl::StatusOr<TimelineFile> Open(const std::string& path);

  TimelineFile(TimelineFile&& other) noexcept;
  TimelineFile& operator=(TimelineFile&&) = delete;
  ~TimelineFile();

  // Each of `events` has a comma before it. After a failure the file is as it was.
  absl::Status Append(const std::string& events);

  // Renames the file to `path`.1, or failing that empties it, and goes on in a new one.
  absl::Status StartAfresh();

  uint64_t size() const { return size_; }

 private:
  explicit TimelineFile(std::string path);

  // Opens and locks whatever is at the path, or a new file.
  absl::Status Take();
  absl::Status Fault(const char* cause) const;

  const std::string path_;
  int file_ = -1;
  uint64_t size_ = 0;  // Up to the closing bracket.
};

}  // namespace gradpool::server
