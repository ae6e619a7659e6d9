// How a server is to stop, and how another has.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"

namespace gradpool::server {

// It may change while the server stops.
struct Departure {
  // Whether to try the last checkpoint again after a failure, and to wait for silent shards.
  bool is_patient() const { return keeps_trying && !gives_up && !is_superseded; }

  std::atomic<bool> for_good = false;  // Clients are not to expect the server back.
  std::atomic<bool> keeps_trying = false;
  std::atomic<bool> gives_up = false;
  std::atomic<bool> is_superseded = false;  // Its state is another daemon's now, and is not saved.
};

// Why a cluster that has an etcd must return to a checkpoint.
struct Loss {
  uint64_t generation = 0;
  std::vector<int> shards;  // Those that lack the state.
  bool was_saved = false;   // One of them has stopped, after the cluster's last checkpoint.
};

// Whether there is no point in trying a last checkpoint again after this outcome.
inline bool IsFinal(const absl::Status& sealed) { return sealed.ok() || absl::IsDataLoss(sealed); }

}  // namespace gradpool::server
