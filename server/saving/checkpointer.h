// Checkpoints, as the handlers of calls see them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "accumulator/reply_cache.h"
#include "checkpoint/take_back.h"
#include "gradpool/results.h"

namespace gradpool::server {

// Thread-safe. No method but List waits.
class Checkpointer {
 public:
  // A call's wish for a checkpoint that begins after it, or to have something taken back from one.
  struct Errand {
    CallId call;
    std::string tag;
    std::optional<checkpoint::Wish> take_back;
    std::function<void(absl::StatusOr<CheckpointInfo>)> done;
  };
  using Stopped = std::function<void(const absl::Status& last_checkpoint)>;

  struct Report {
    std::optional<CheckpointInfo> last;
    int64_t failures = 0;
    std::vector<std::string> warnings;
  };

  // Returns what cancels the wait, and says whether that was in time. An errand that has begun goes
  // on, and `done` then runs.
  virtual absl::StatusOr<std::function<bool()>> Request(Errand errand) = 0;
  // Something has been created or deleted, which workers could not recover from forgetting.
  virtual void Soon() = 0;
  // Has the server stop for good if it can write its last checkpoint, and otherwise go on.
  virtual void StopIfSaved(Stopped done) = 0;
  // Reads the disk. Newest first.
  virtual absl::StatusOr<std::vector<CheckpointInfo>> List() const = 0;
  virtual Report report() const = 0;
  // What a request is waiting for.
  virtual std::string Explain() const = 0;

 protected:
  ~Checkpointer() = default;
};

}  // namespace gradpool::server
