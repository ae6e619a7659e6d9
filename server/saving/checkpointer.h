// When shard 0 has its cluster save, recover and stop.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "accumulator/reply_cache.h"
#include "checkpoint/take_back.h"
#include "gradpool/results.h"
#include "server/saving/departure.h"

namespace gradpool::v1 {
class Note;
}

namespace gradpool::server {

class Disk;
struct Daemon;

// How a server that has stopped reports a last checkpoint that failed.
inline absl::Status StoppedUnsaved(const absl::Status& saved) {
  return WithContext(saved, "the server has stopped with no last checkpoint");
}

// It has a thread, on which it does one of those things at a time. Thread-safe. No method but Open,
// Stop and List waits.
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

  // Gives the daemon its leader, and itself. A lone server has restored when this returns. A
  // cluster that cannot calls `give_up`.
  static absl::StatusOr<std::unique_ptr<Checkpointer>> Open(Daemon& daemon, Disk disk,
                                                            std::function<void()> give_up);
  virtual ~Checkpointer() = default;

  // Once the server listens.
  virtual void Start() = 0;
  // Fails the waiting calls, waits for the last checkpoint, and drops all models. Call it once, and
  // while the server still listens.
  virtual absl::Status Stop(const Departure& departure) = 0;

  // As Peers::Listeners, and Runtime::on_broken.
  virtual void OnNote(int shard, const v1::Note& note) = 0;
  virtual void OnRestart(int shard) = 0;
  virtual void OnBroken(uint64_t model) = 0;
  // As Member::Hooks. With a member, it does nothing until one of these.
  virtual void OnPromoted(bool has_state) = 0;
  virtual void OnLoss(const Loss& loss) = 0;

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
};

}  // namespace gradpool::server
