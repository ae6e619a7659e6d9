// What every shard does on its own data folder.
#pragma once

#include <memory>
#include <string>

#include "checkpoint/folder.h"
#include "gradpool/v1/cluster.pb.h"
#include "server/daemon.h"
#include "server/saving/freezer.h"

namespace gradpool::server {

// Shard 0 chooses the chores, and does each itself as well. Use it from one thread. Its methods
// block.
class Disk {
 public:
  struct Result {
    std::string receipt;  // Of a part that has been written.
    Objects objects;      // What has been read, and neither the registry nor the member has yet.
  };

  // Locks the folder of --data-dir, if there is one.
  static absl::StatusOr<Disk> Open(Daemon& daemon);

  // `freezer` has what a `write` is to write. With no folder it can only restore to nothing.
  absl::StatusOr<Result> Do(const v1::Chore& chore, Freezer* freezer = nullptr,
                            const KeepWaiting& keep_waiting = {});

  // Null if the server saves nothing. Resetting it leaves the folder to another server.
  std::shared_ptr<checkpoint::Folder>& folder() { return folder_; }

 private:
  explicit Disk(Daemon& daemon) : daemon_(daemon) {}

  absl::StatusOr<Result> Restore(const v1::Restore& restore);
  absl::StatusOr<Result> RestoreOwnShare(const v1::Restore& restore);
  absl::StatusOr<Result> Read(const v1::Restore& restore);

  Daemon& daemon_;
  std::shared_ptr<checkpoint::Folder> folder_;
};

}  // namespace gradpool::server
