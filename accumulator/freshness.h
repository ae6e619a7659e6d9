// The promise Fresh, for accumulators and models alike.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "base/status.h"

namespace gradpool {

// Which weights a gradient was computed from.
struct Stamp {
  uint64_t incarnation = 0;  // 0 stands for the current one.
  int64_t local_step = 0;
};

// What a stamp is judged against.
struct Freshness {
  // False if the gradient is stale. `type` is the check of its dtype. A wrong dtype is reported
  // even for an old step, since computing it again would not mend it, but not for another
  // incarnation, whose dtype may have been different.
  absl::StatusOr<bool> Judge(Stamp stamp, const absl::Status& type = {}) const {
    if (stamp.incarnation != 0 && stamp.incarnation != incarnation) return false;
    GP_RETURN_IF_ERROR(type);
    // Unsigned, because the distance between two steps may not fit in an int64.
    const uint64_t age = static_cast<uint64_t>(step) - static_cast<uint64_t>(stamp.local_step);
    return stamp.local_step >= step || !max_staleness || std::cmp_less_equal(age, *max_staleness);
  }

  uint64_t incarnation = 0;
  int64_t step = 0;
  std::optional<int64_t> max_staleness = 0;  // With no value, no step is too old.
};

}  // namespace gradpool
