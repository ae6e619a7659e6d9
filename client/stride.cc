#include "client/stride.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"

namespace gradpool::client {
namespace {

constexpr char kPosition[] = "gradpool.local_step";
constexpr char kStepsByWeight[] = "gradpool.local_steps_by_weight";
constexpr char kSeconds[] = "gradpool.seconds_per_local_step";
constexpr int64_t kStepsInMean = 16;

}  // namespace

Stride::Stride(const Settings& settings, const LocalOptions& options)
    : workers_(static_cast<double>(std::max(settings.start_quorum, settings.quorum.value_or(1)))),
      fragments_(static_cast<double>(options.fragments)),
      adapts_(!options.wait) {}

int64_t Stride::StepsFor(int64_t steps) const {
  return std::max<int64_t>(1, std::llround(static_cast<double>(steps) * speed_));
}

void Stride::Step(std::optional<absl::Duration> took, double unmerged) {
  position_ = std::max(position_, merged_position_ + unmerged * length_);
  if (!took) return;
  const double seconds = absl::ToDoubleSeconds(*took);
  // A pause, as for an evaluation, says little of the next steps.
  const double usual = timed_++ == 0 ? seconds : std::min(seconds, 4 * seconds_);
  seconds_ += (usual - seconds_) / static_cast<double>(std::min(timed_, kStepsInMean));
}

void Stride::Tell(int64_t steps, PushOptions& push) const {
  if (push.weight == 0) return;
  push.metrics[kPosition] = merged_position_;
  // Metrics are weighted means, so this one times the merge's weight is the sum of the steps.
  push.metrics[kStepsByWeight] = static_cast<double>(steps) / push.weight;
  if (adapts_ && seconds_ > 0) push.metrics[kSeconds] = seconds_;
  // Metrics are not saved, and extras are. One with no form is not exported.
  const double after = merged_position_ + static_cast<double>(steps) * length_ / fragments_;
  push.extras[kPosition] = {.kind = absl::StrFormat("%.17g", after)};
}

void Stride::Hear(Snapshot& job, int64_t own_steps, bool is_new_incarnation) {
  // A push weighs as much as its steps, so this mean of times is one over the mean of the speeds.
  const auto seconds = job.metrics.extract(kSeconds);
  if (seconds && seconds_ > 0) speed_ = std::clamp(seconds.mapped() / seconds_, 0.01, 100.0);
  const auto before = job.metrics.extract(kPosition);
  const auto steps = job.metrics.extract(kStepsByWeight);
  const auto saved = job.news.extras.extract(kPosition);
  if (!before || !steps) {
    if (is_new_incarnation) merged_position_ = 0;
    if (saved && !absl::SimpleAtod(saved.mapped().kind, &merged_position_)) merged_position_ = 0;
    return;
  }
  const double positions = std::round(steps.mapped() * job.weight) / workers_;
  merged_position_ = before.mapped() + positions / fragments_;
  if (own_steps == 0) return;
  recent_positions_ = recent_positions_ / 2 + positions;
  recent_own_steps_ = recent_own_steps_ / 2 + static_cast<double>(own_steps);
  length_ = recent_positions_ / recent_own_steps_;
}

}  // namespace gradpool::client
