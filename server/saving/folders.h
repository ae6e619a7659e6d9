// The data folders of all shards, as shard 0 writes whole checkpoints to them and restores those.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "checkpoint/folder.h"
#include "checkpoint/history.h"
#include "checkpoint/take_back.h"
#include "server/saving/chores.h"
#include "server/saving/disk.h"

namespace gradpool::server {

// Its methods block. Use it from one thread.
class Folders {
 public:
  // Without a folder it can only restore a cluster to holding nothing.
  Folders(Daemon& daemon, Chores& chores, Disk disk)
      : daemon_(daemon), chores_(chores), disk_(std::move(disk)) {}

  // Saves the registry while it goes on serving, and thins the history. A failure harms none of the
  // newest checkpoints.
  absl::StatusOr<checkpoint::Listed> Save(const std::string& tag, bool is_interim,
                                          const KeepWaiting& keep_waiting);

  // False if it is gone, and in a cluster, whose other folders cannot be seen from here.
  bool IsSurelyNewest(const checkpoint::Listed& checkpoint);

  // Has every shard read one model or accumulator, runs `before_replacing`, and unless that fails
  // puts it in the registry. Returns where it is from.
  absl::StatusOr<checkpoint::Listed> TakeBack(checkpoint::Wish wish, const CallId& call,
                                              const KeepWaiting& keep_waiting,
                                              absl::FunctionRef<absl::Status()> before_replacing);

  struct Restored {
    Objects objects;
    std::optional<checkpoint::Listed> from;  // No value if there has never been a checkpoint.
  };
  // Returns every shard to the newest checkpoint that is whole on all of them, and sets newer ones
  // aside. If there is none that is, it fails and touches nothing. The registry must be clear.
  absl::StatusOr<Restored> Restore(const KeepWaiting& keep_waiting);

  // Leaves the folder to another server. Nothing else may be called afterwards.
  void Close() { folder_.reset(); }

 private:
  absl::StatusOr<checkpoint::Listed> Write(int64_t number, const std::string& tag, bool is_interim,
                                           const KeepWaiting& keep_waiting);
  checkpoint::Retention RetentionOf(const std::vector<checkpoint::Listed>& all,
                                    bool is_short_of_room);
  void WarnIfMaxDiskIsTight(uint64_t bytes_each);
  absl::Status Prune(bool is_short_of_room, const KeepWaiting& keep_waiting);
  absl::StatusOr<Restored> RestoreFrom(std::optional<checkpoint::Listed> from,
                                       const KeepWaiting& keep_waiting);
  // Has every shard do the chore, and returns how that went here.
  absl::Status DoEverywhere(const v1::Chore& chore);
  void SetAside(int64_t number);
  // These two do nothing without a member.
  absl::Status AskForNumbers(const KeepWaiting& keep_waiting);
  absl::Status AwaitConfirmation(const KeepWaiting& keep_waiting) const;

  Daemon& daemon_;
  Chores& chores_;
  Disk disk_;
  std::shared_ptr<checkpoint::Folder>& folder_ = disk_.folder();
  int64_t least_number_ = 0;                 // Above failed ones, and those of other shards.
  uint64_t others_room_ = UINT64_MAX;        // The least Folder::Room of the other shards.
  std::optional<int64_t> taking_back_from_;  // It is not pruned meanwhile.
  bool has_warned_of_max_disk_ = false;
};

}  // namespace gradpool::server
