// How shard 0 and each other shard reach each other.
#pragma once

#include <string>

#include "base/status.h"
#include "gradpool/v1/cluster.pb.h"

namespace gradpool::server {

// Between two processes, notes arrive in order and each once. Thread-safe.
class Peers {
 public:
  virtual ~Peers() = default;

  // Only queues.
  virtual void Send(int shard, const v1::Note& note) = 0;

  // "shard 2 at 10.0.0.7:7411".
  virtual std::string NameOf(int shard) const = 0;
  // Names the shards with which either direction has been silent for this long, and why. Empty if
  // there are none. Silence before `since` does not count.
  std::string Trouble(absl::Duration silence = absl::Seconds(1.5),
                      absl::Time since = absl::InfinitePast()) const {
    return FindTrouble(silence, since);
  }

  // What the follower `shard` answers a call that is for shard 0.
  absl::Status OnlyForShard0(int shard) const {
    return Failure(absl::StatusCode::kOutOfRange, "this is shard %d, and the call belongs on %s",
                   shard, NameOf(0));
  }

 private:
  virtual std::string FindTrouble(absl::Duration silence, absl::Time since) const = 0;
};

}  // namespace gradpool::server
