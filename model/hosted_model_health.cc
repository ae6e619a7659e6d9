// Bad pushes and divergence: who is named, where, and in which words.
#include <utility>

#include "base/text/text.h"
#include "model/hosted_model.h"

namespace gradpool {
namespace {

constexpr absl::Duration kLogEvery = absl::Minutes(1);  // Of one worker, or of divergence.
constexpr absl::Duration kWarnFor = absl::Hours(24);

}  // namespace

void HostedModel::SetLog(std::function<void(const std::string&)> log) {
  MutexLock lock(mu_);
  log_ = std::move(log);
}

void HostedModel::LogAtMostEveryMinute(const std::string& text, absl::Time& last, absl::Time now) {
  if (!log_ || now < last + kLogEvery) return;
  last = now;
  strand_.Queue([log = log_, text] { log(text); });
}

void HostedModel::Blame(BadPushes& record, std::string what, absl::Time now) {
  record.latest = std::move(what);
  record.latest_at = now;
  LogAtMostEveryMinute(record.latest, record.logged_at, now);
}

absl::Status HostedModel::CheckSize(const Bundle& bundle, absl::Time now) {
  absl::Status status = bundle.size.Check(settings_.max_norm.has_value());
  if (status.ok()) return status;
  Hear(bundle.worker, now);
  BadPushes& record = roster_.BadPushesOf(bundle.worker);
  ++record.overflowing;
  Blame(record,
        absl::StrFormat("a push of worker %s for step %d was refused: %s", Quote(bundle.worker),
                        round_.step, status.message()),
        now);
  return status;
}

void HostedModel::HearSize(const Bundle& bundle) {
  const double norm = std::sqrt(bundle.size.squares);
  norms_.Hear(norm, bundle.weight);
  peers_norms_.Hear(bundle.worker, norm);
  peers_weights_.Hear(bundle.worker, bundle.weight);
}

void HostedModel::JudgeSizes(absl::Time now) {
  for (const auto& [what, peers] :
       {std::pair("norm", &peers_norms_), {"weight", &peers_weights_}}) {
    for (const PeerWatch::Outlier& push : peers->EndStep()) {
      BadPushes& record = roster_.BadPushesOf(push.worker);
      ++record.outlying;
      Blame(
          record,
          absl::StrFormat("a push of worker %s counted in step %d with a %s of %.3g, where others "
                          "reach about %.3g",
                          Quote(push.worker), round_.step, what, push.measure, push.typical),
          now);
    }
  }
  const bool was_diverging = norms_.level().is_diverging();
  norms_.EndStep();
  if (norms_.level().is_diverging() && !was_diverging)
    LogAtMostEveryMinute(DescribeDivergence(), divergence_logged_at_, now);
}

std::string HostedModel::DescribeDivergence() const {
  return absl::StrFormat(
      "it seems to diverge: its gradients' norm is over %g times the usual %.3g. Where the server "
      "saves, `gradpool restore` takes it back to before that",
      NormLevel::kFarFactor, norms_.level().usual);
}

void HostedModel::AddHealth(ModelInfo& info, absl::Time now) const {
  info.diverging = norms_.level().is_diverging();
  if (info.diverging) info.warnings.push_back(DescribeDivergence());
  for (const auto& [name, worker] : roster_.workers()) {
    const BadPushes& record = worker.bad_pushes;
    if (now < record.latest_at + kWarnFor) info.warnings.push_back(record.latest);
  }
}

}  // namespace gradpool
