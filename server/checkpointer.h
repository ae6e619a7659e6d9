// Checkpoints, as the handlers of calls see them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "accumulator/reply_cache.h"
#include "gradpool/results.h"

namespace gradpool::server {

// Thread-safe. No method waits.
class Checkpointer {
 public:
  using Done = std::function<void(absl::StatusOr<CheckpointInfo>)>;

  struct Report {
    std::optional<CheckpointInfo> last;
    int64_t failures = 0;
    std::vector<std::string> warnings;
  };

  // Asks for a checkpoint that begins after this call. Returns what cancels the wait for it, and
  // says whether that was in time. A checkpoint that has begun goes on, and `done` then runs.
  virtual absl::StatusOr<std::function<bool()>> Request(const CallId& call, std::string tag,
                                                        Done done) = 0;
  // Something has been created or deleted, which workers could not recover from forgetting.
  virtual void Soon() = 0;
  virtual Report report() const = 0;
  // What a request is waiting for.
  virtual std::string Explain() const = 0;

 protected:
  ~Checkpointer() = default;
};

}  // namespace gradpool::server
