// When a step has enough gradients.
#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"
#include "gradpool/spec.h"
#include "model/engine/changes.h"
#include "model/workers/roster.h"

namespace gradpool {

// The step that is being filled. A time that has not come is infinitely far off.
struct Round {
  int64_t step = 0;
  bool is_first = false;  // No step of the model has been flushed yet.
  int64_t count = 0;
  double weight = 0;
  ChangesWanted changes = ChangesWanted::kNone;
  absl::Time began;
  absl::Time first_gradient = absl::InfiniteFuture();
  absl::Time quorum_met = absl::InfiniteFuture();
  int64_t start_quorum = 1;  // For the first step, as StartQuorum last gave it.
};

// The setting, less the workers that the first step cannot expect any more.
int64_t StartQuorum(const Settings& settings, const Round& round, const Roster& roster,
                    absl::Time now);

// Whether the count and the lease holders satisfy the quorum, with no regard to time.
bool HasQuorum(const Settings& settings, const Round& round, const Roster& roster);

// For a model with a target weight: whether a worker that has just reported its sum is to push it.
bool HasSummedEnough(const Worker& worker, double target, const Round& round, const Roster& roster,
                     absl::Time now);

// When the step is to be flushed if nothing else happens: after the grace, or at the deadline.
absl::Time FlushTime(const Settings& settings, const Round& round, const Roster& roster);

// "step 41 has 2 of 4 gradients; "w3" last heard 38 s ago".
std::string ExplainRound(const Settings& settings, const Round& round, const Roster& roster,
                         absl::Time now);

}  // namespace gradpool
