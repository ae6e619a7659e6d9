// How a server is to stop.
#pragma once

#include <atomic>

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

// Whether there is no point in trying a last checkpoint again after this outcome.
inline bool IsFinal(const absl::Status& sealed) { return sealed.ok() || absl::IsDataLoss(sealed); }

}  // namespace gradpool::server
