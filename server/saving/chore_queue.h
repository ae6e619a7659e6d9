// The chores that shard 0 has sent to this shard.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <thread>

#include "server/saving/departure.h"
#include "server/saving/disk.h"

namespace gradpool::server {

// Does them in turn on a thread of its own, so that orders keep flowing while the disk works.
// Thread-safe.
class ChoreQueue {
 public:
  // Gives the daemon its follower.
  ChoreQueue(Daemon& daemon, Disk disk);

  // As those of Checkpointer. Stop has shard 0 write the last checkpoint.
  void OnNote(const v1::Note& note);
  void OnRestart();
  // As Member::Hooks.
  void OnGeneration(uint64_t generation);
  void Start();
  absl::Status Stop(const Departure& departure);

 private:
  struct Queued {
    uint64_t generation;
    v1::Chore chore;
    std::unique_ptr<Freezer> freezer;
  };

  absl::Status AwaitSeal(const Departure& departure);
  std::optional<Queued> Next();
  absl::StatusOr<std::string> Do(Queued& queued);
  void Report(const v1::Chore& chore, const absl::StatusOr<std::string>& receipt);
  absl::Status CheckWanted(uint64_t generation);

  Daemon& daemon_;
  Disk disk_;  // The thread's.
  // The models frozen since the last checkpoint. It belongs to whoever receives the notes.
  std::unique_ptr<Freezer> freezer_ = std::make_unique<Freezer>();
  std::thread thread_;

  Mutex mu_;
  CondVar changed_;
  uint64_t generation_ ABSL_GUARDED_BY(mu_) = 0;
  std::deque<Queued> queue_ ABSL_GUARDED_BY(mu_);
  std::optional<absl::Status> sealed_ ABSL_GUARDED_BY(mu_);  // Once training has stopped.
  bool is_leaving_ ABSL_GUARDED_BY(mu_) = false;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace gradpool::server
