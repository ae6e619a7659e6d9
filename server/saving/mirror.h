// Keeps a standby's data folder a copy of its primary's, so that either can restore the shard.
#pragma once

#include <memory>

#include "base/threads/mutex.h"
#include "checkpoint/folder.h"
#include "server/daemon.h"
#include "server/failover/letters.h"

namespace gradpool::server {

// Sets Daemon::newest_checkpoint, if the daemon has an etcd.
void NoteNewestCheckpoint(const checkpoint::Folder& folder, Daemon& daemon);

// On a primary, and it blocks. Copies the newest checkpoint and those with a tag, and one of the
// older history, where the standby lacks them. A failure is only logged: the checkpoint stands.
void CopyToStandby(const checkpoint::Folder& folder, const Daemon& daemon);

// The standby's end. Thread-safe, and its methods block.
class Mirror {
 public:
  Mirror(Daemon& daemon, std::shared_ptr<checkpoint::Folder> folder)
      : daemon_(daemon), folder_(std::move(folder)) {}

  failover::letter::Filed Do(const failover::letter::Filing& filing);
  // From now on it leaves the folder alone.
  void Close();

 private:
  absl::Status Change(const failover::letter::Filing& filing) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Daemon& daemon_;
  Mutex mu_;
  std::shared_ptr<checkpoint::Folder> folder_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool::server
