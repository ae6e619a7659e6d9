// How far one worker's local steps carry the job.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/time/time.h"
#include "gradpool/model.h"

namespace gradpool::client {

// The job's position is the local steps of all its workers, over the number of workers that it
// starts with. So an epoch is equally long whoever trains on it. Workers learn each other's speeds
// and steps from metrics that ride with their pushes. Not thread-safe.
class Stride {
 public:
  Stride(const Settings& settings, const LocalOptions& options);

  // That of the last merge, and a guess at what the job has done since. Only Settle takes it back.
  double position() const { return position_; }
  // How many of this worker's steps take as long as `steps` of an average worker's. Workers of
  // different speeds are to send at about the same time.
  int64_t StepsFor(int64_t steps) const;

  // `took` has no value after a wait. `unmerged` is the mean over the fragments of this worker's
  // steps that the job lacks.
  void Step(std::optional<absl::Duration> took, double unmerged);
  // For when this worker has nothing unmerged.
  void Settle() { position_ = merged_position_; }

  // Adds its riders to a push of so many steps, whose weight is set.
  void Tell(int64_t steps, PushOptions& push) const;
  // Takes them out of a result. It has so many of this worker's steps.
  void Hear(Snapshot& job, int64_t own_steps, bool is_new_incarnation);

 private:
  const double workers_;
  const double fragments_;
  const bool adapts_;  // Otherwise all workers take the same number of steps.

  double merged_position_ = 0;  // The same on all workers that have taken that merge in.
  double position_ = 0;
  // Sums over the last few merges, and their ratio: how far the job moves in one step here.
  double recent_positions_ = 0;
  double recent_own_steps_ = 0;
  double length_ = 1;

  double speed_ = 1;    // Over that of an average worker.
  double seconds_ = 0;  // Of one of this worker's steps, lately.
  int64_t timed_ = 0;
};

}  // namespace gradpool::client
