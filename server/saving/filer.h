// Keeps a standby's data folder a copy of its primary's, so that either can restore the shard.
#pragma once

#include <memory>
#include <set>
#include <string>

#include "base/threads/mutex.h"
#include "checkpoint/folder.h"
#include "server/daemon.h"
#include "server/failover/letters.h"

namespace gradpool::server {

// Sets Daemon::newest_checkpoint, if the daemon has an etcd.
void NoteNewestCheckpoint(const checkpoint::Folder& folder, Daemon& daemon);
// The same for Daemon::folder_id. A folder that has no id is given one.
absl::Status NoteFolderId(const checkpoint::Folder& folder, Daemon& daemon);

// Thread-safe, and its methods block.
class Filer {
 public:
  // With a null folder it does nothing.
  Filer(Daemon& daemon, std::shared_ptr<checkpoint::Folder> folder);

  // ---- On a primary. A failure is only reported: the checkpoint stands. ----

  // Copies the newest checkpoint and those with a tag, where the standby lacks them, and has it
  // remove those that have been pruned here.
  void CopyNewest() { Copy(/*with_history=*/false); }
  // The same, and one of the older ones. Returns whether there was any to copy.
  bool CopyHistory() { return Copy(/*with_history=*/true); }
  // Why the last copy failed, or "". It does not block.
  std::string warning() const;

  // ---- On a standby ----

  failover::letter::Filed Do(const failover::letter::Filing& filing);
  // From now on it changes nothing in the folder.
  void StopFiling();

 private:
  bool Copy(bool with_history);
  absl::StatusOr<bool> CopyWhatItLacks(bool with_history) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Change(const failover::letter::Filing& filing) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Daemon& daemon_;
  const std::string path_;
  Mutex mu_;
  std::shared_ptr<checkpoint::Folder> folder_ ABSL_GUARDED_BY(mu_);
  // What this folder has had. The standby may have older history of its own, which is to stay.
  std::set<int64_t> had_ ABSL_GUARDED_BY(mu_);
  mutable Mutex warning_mu_;  // Innermost.
  std::string warning_ ABSL_GUARDED_BY(warning_mu_);
};

}  // namespace gradpool::server
