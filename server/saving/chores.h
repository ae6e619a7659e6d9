// Shard 0's requests for work on the other shards' disks.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/threads/mutex.h"
#include "gradpool/v1/cluster.pb.h"
#include "server/daemon.h"
#include "server/saving/freezer.h"

namespace gradpool::server {

// On a lone server there is nobody to ask, and all is done at once. One thread asks; any receives.
class Chores {
 public:
  explicit Chores(const Daemon& daemon) : daemon_(daemon) {}

  // A `restore` begins a new generation, which makes shard 0 deaf to what the others said before.
  void Ask(v1::Chore chore);
  // With no answer wanted.
  void Tell(v1::Chore chore);

  // Every answer to what was asked last, or the first failure among them.
  absl::StatusOr<std::vector<v1::Done>> Await(const KeepWaiting& keep_waiting);
  void Receive(int shard, const v1::Done& done);
  // The names of the shards that have yet to answer, or "".
  std::string Missing() const;

 private:
  const Daemon& daemon_;
  uint64_t generation_ = 0;

  mutable Mutex mu_;
  CondVar answered_;
  uint64_t asked_ ABSL_GUARDED_BY(mu_) = 0;
  std::map<int, v1::Done> answers_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool::server
