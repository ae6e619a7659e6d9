// What a server does besides answering calls: it saves, restores, and stays in step with its
// cluster.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "server/host.h"

namespace gradpool::v1 {
class Note;
}

namespace gradpool::server {

// How a server is to stop. It may change while the server does.
struct Departure {
  // Whether to try the last checkpoint again after a failure, and to wait for silent shards.
  bool is_patient() const { return keeps_trying && !gives_up; }

  std::atomic<bool> for_good = false;  // Clients are not to expect the server back.
  std::atomic<bool> keeps_trying = false;
  std::atomic<bool> gives_up = false;
};

// Whether there is no point in trying a last checkpoint again after this outcome.
inline bool IsFinal(const absl::Status& sealed) { return sealed.ok() || absl::IsDataLoss(sealed); }

// Thread-safe.
class Role {
 public:
  virtual ~Role() = default;

  // From Links.
  virtual void OnNote(int shard, const v1::Note& note) = 0;
  virtual void OnRestart(int shard) = 0;
  // As Runtime::on_broken.
  virtual void OnBroken(uint64_t model) = 0;

  // Once the server listens.
  virtual void Start() = 0;
  // Fails the waiting calls, waits for the last checkpoint, and drops all models. Call it once, and
  // while the server still listens.
  virtual absl::Status Stop(const Departure& departure) = 0;
};

// These lock the data folder, and fill in the host, whose links exist but have not started. A lone
// server has restored when this returns. A cluster that cannot calls `give_up`.
absl::StatusOr<std::unique_ptr<Role>> NewLeaderRole(Host& host, std::function<void()> give_up);
absl::StatusOr<std::unique_ptr<Role>> NewFollowerRole(Host& host);

}  // namespace gradpool::server
