// A record of steps and pushes, for Perfetto.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "model/log/observer.h"

namespace gradpool::server {

// Models only queue their events, and a thread of its own writes them a few times a second. If the
// disk falls behind, events are dropped and the file says how many. Thread-safe.
class Timeline {
 public:
  static constexpr uint64_t kMostBytes = uint64_t{64} << 20;

  // See TimelineFile::Open.
  static absl::StatusOr<std::unique_ptr<Timeline>> Start(const std::string& path,
                                                         uint64_t most_bytes = kMostBytes);

  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  // Writes what is queued.
  ~Timeline();

  // For a model on the monotonic clock. It may outlive the timeline.
  std::shared_ptr<ModelObserver> Observe(const std::string& model) const;

 private:
  class Queue;
  class Observer;

  Timeline();

  const std::shared_ptr<Queue> queue_;
  std::thread writer_;
};

}  // namespace gradpool::server
