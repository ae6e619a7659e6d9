// What a server does besides answering calls: it saves, restores, and stays in step with its
// cluster.
#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "server/host.h"

namespace gradpool::v1 {
class Note;
}

namespace gradpool::server {

// Thread-safe.
class Role {
 public:
  virtual ~Role() = default;

  // From Links.
  virtual void OnNote(int shard, const v1::Note& note) = 0;
  virtual void OnRestart(int shard) = 0;

  // Once the server listens.
  virtual void Start() = 0;
  // Fails the waiting calls, waits for the last checkpoint, and drops all models. Call it once, and
  // while the server still listens. If `for_good`, clients are not to expect it back.
  virtual absl::Status Stop(bool for_good) = 0;
};

// These lock the data folder, and fill in the host, whose links exist but have not started. A lone
// server has restored when this returns. A cluster that cannot calls `give_up`.
absl::StatusOr<std::unique_ptr<Role>> NewLeaderRole(Host& host, std::function<void()> give_up);
absl::StatusOr<std::unique_ptr<Role>> NewFollowerRole(Host& host);

}  // namespace gradpool::server
