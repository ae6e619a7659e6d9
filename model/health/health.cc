#include "model/health/health.h"

#include "base/text/text.h"

namespace gradpool {
namespace {

constexpr absl::Duration kLogEvery = absl::Minutes(1);
constexpr absl::Duration kWarnFor = absl::Hours(24);

}  // namespace

void Health::Warn(const std::string& text, absl::Time& last, absl::Time now) {
  if (now < last + kLogEvery) return;
  last = now;
  warnings_.push_back(text);
}

void Health::Blame(BadPushes& pushes, std::string what, absl::Time now) {
  pushes.latest = std::move(what);
  pushes.latest_at = now;
  Warn(pushes.latest, pushes.logged_at, now);
}

std::string Health::Hear(const std::string& worker, double norm, double weight, uint64_t digest) {
  norms.Hear(norm, weight);
  peers_norms_.Hear(worker, norm);
  peers_weights_.Hear(worker, weight);
  return twins.Hear(worker, digest) ? twins.warning() : "";
}

void Health::HearOverflow(const std::string& worker, const absl::Status& why, int64_t step,
                          Roster& roster, absl::Time now) {
  BadPushes& pushes = roster.BadPushesOf(worker);
  ++pushes.overflowing;
  Blame(pushes,
        absl::StrFormat("a push of worker %s for step %d was refused: %s", Quote(worker), step,
                        why.message()),
        now);
}

void Health::EndStep(int64_t step, Roster& roster, absl::Time now) {
  for (const auto& [what, peers] :
       {std::pair("norm", &peers_norms_), {"weight", &peers_weights_}}) {
    for (const PeerWatch::Outlier& push : peers->EndStep()) {
      BadPushes& pushes = roster.BadPushesOf(push.worker);
      ++pushes.outlying;
      Blame(pushes,
            absl::StrFormat("a push of worker %s counted in step %d with a %s of %.3g, where "
                            "others reach about %.3g",
                            Quote(push.worker), step, what, push.measure, push.typical),
            now);
    }
  }
  const bool was_diverging = norms.level().is_diverging();
  norms.EndStep();
  if (norms.level().is_diverging() && !was_diverging)
    Warn(DescribeDivergence(), divergence_warned_at_, now);
}

std::string Health::DescribeDivergence() const {
  return absl::StrFormat(
      "it seems to diverge: its gradients' norm is over %g times the usual %.3g. Where the server "
      "saves, `gradpool restore` takes it back to before that",
      NormLevel::kFarFactor, norms.level().usual);
}

void Health::Describe(const Roster& roster, absl::Time now, ModelInfo& info) const {
  info.diverging = norms.level().is_diverging();
  if (info.diverging) info.warnings.push_back(DescribeDivergence());
  if (!twins.warning().empty()) info.warnings.push_back(twins.warning());
  for (const auto& [name, worker] : roster.workers()) {
    if (now < worker.bad_pushes.latest_at + kWarnFor)
      info.warnings.push_back(worker.bad_pushes.latest);
    if (worker.holds_lease && worker.stale_streak >= kStaleStreakWarning) {
      info.warnings.push_back(absl::StrFormat("the last %d pushes of worker %s were all stale",
                                              worker.stale_streak, Quote(name)));
    }
  }
}

}  // namespace gradpool
