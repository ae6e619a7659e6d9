// Who is there, what they have claimed, and how the model describes itself.
#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/text/text.h"
#include "model/hosted_model.h"
#include "spec/comparison.h"
#include "spec/hyperparameters.h"
#include "spec/validation.h"

namespace gradpool {
namespace {

// The values of `after` that `before` does not have.
HyperparametersByGroup Changed(HyperparametersByGroup before, const HyperparametersByGroup& after) {
  HyperparametersByGroup changed;
  for (const auto& [group, values] : after) {
    for (const auto& [name, value] : values) {
      const auto old = before[group].find(name);
      if (old == before[group].end() || old->second != value) changed[group][name] = value;
    }
  }
  return changed;
}

}  // namespace

void HostedModel::LimitWorkers(int64_t most) {
  MutexLock lock(mu_);
  max_workers_ = most;
}

absl::Status HostedModel::CheckRoomFor(const std::string& worker, absl::Time now) const {
  const auto is_present = [&](const std::string& name) {
    mu_.AssertHeld();
    return roster_.IsPresent(name, settings_.lease, now);
  };
  const auto& known = roster_.workers();
  if (std::ssize(known) < max_workers_ || is_present(worker) ||
      std::ranges::count_if(known, [&](const auto& entry) { return is_present(entry.first); }) <
          max_workers_) {
    return absl::OkStatus();
  }
  return Failure(absl::StatusCode::kResourceExhausted,
                 "it has %d workers, which is the limit (--max-workers)", max_workers_);
}

void HostedModel::Hear(const std::string& worker, absl::Time now) {
  if (worker.empty() || worker.size() > kMaxNameBytes || !CheckRoomFor(worker, now).ok()) return;
  roster_.Prune(settings_.lease, now);
  roster_.Hear(worker, now);
}

bool HostedModel::HasLease(const std::string& worker) const {
  MutexLock lock(mu_);
  const Worker* known = roster_.Find(worker);
  return known != nullptr && known->holds_lease;
}

absl::Duration HostedModel::Heartbeat(const std::string& worker, uint64_t connection) {
  MutexLock lock(mu_);
  const absl::Time now = runtime_.clock.Now();
  roster_.Prune(settings_.lease, now);
  if (CheckRoomFor(worker, now).ok()) roster_.Heartbeat(worker, connection, now);
  return settings_.lease;
}

bool HostedModel::AreOthersTraining(const std::string& worker, absl::Time now) const {
  return std::ranges::any_of(roster_.workers(), [&](const auto& entry) {
    mu_.AssertHeld();
    const auto& [name, other] = entry;
    if (!roster_.IsPresent(name, settings_.lease, now)) return false;
    if (round_.is_first && (other.is_member || other.pushed)) return true;
    // A restored lease says only that its holder was there before.
    const bool has_returned = other.connection != 0 || !restored_holders_.contains(name);
    return name != worker && other.holds_lease && has_returned;
  });
}

absl::StatusOr<std::vector<std::string>> HostedModel::Join(const std::string& worker,
                                                           const ModelSpec& wanted, bool update) {
  StrandLock lock(mu_, strand_);
  const absl::Time now = runtime_.clock.Now();
  const HyperparametersByGroup given = HyperparametersOf(wanted);
  ModelSpec stored = SpecLocked();
  GP_RETURN_IF_ERROR(CheckJoin(stored, wanted).status());
  if (starting_hyperparameters_.empty()) starting_hyperparameters_ = given;
  const std::vector<std::string> differences =
      CompareHyperparameters(stored, starting_hyperparameters_, given);
  if (!differences.empty() && update) {
    GP_RETURN_IF_ERROR(
        bulletin_.SetHyperparameters(Changed(starting_hyperparameters_, given), std::nullopt));
    starting_hyperparameters_ = given;
  } else if (!differences.empty() && !AreOthersTraining(worker, now)) {
    return FailedPrecondition(
        "it exists at step %d, nobody is training it, and it was started with other "
        "hyperparameters: %s. To go on from its weights with the new ones, open it with "
        "if_exists=\"update\". To start anew, use another name, or remove it with `gradpool "
        "delete`",
        published_, absl::StrJoin(differences, "; "));
  }
  Hear(worker, now);
  if (roster_.Find(worker) != nullptr) roster_.Enlist(worker);
  PutHyperparameters(starting_hyperparameters_, stored);
  return CheckJoin(stored, wanted);
}

void HostedModel::Disconnect(const std::string& worker, uint64_t connection) {
  StrandLock lock(mu_, strand_);
  const absl::Time now = runtime_.clock.Now();
  if (!roster_.Disconnect(worker, connection, now + settings_.lease)) return;
  if (round_.is_first) roster_.Discharge(worker, settings_.lease, now);
  claims_.Release(worker);
  ledger_.Forget(worker);
  Advance(now);
}

absl::Status HostedModel::Leave(const CallId& call, const std::string& worker) {
  GP_RETURN_IF_ERROR(ValidateName(worker, "a worker's name"));
  StrandLock lock(mu_, strand_);
  GP_RETURN_IF_ERROR(closed_);
  const absl::Time now = runtime_.clock.Now();
  return changes_.Once(call, now, [&] {
    mu_.AssertHeld();
    if (roster_.Find(worker) != nullptr) {
      roster_.Hear(worker, now);
      roster_.EndLease(worker);
      if (round_.is_first) roster_.Discharge(worker, settings_.lease, now);
    }
    ledger_.Forget(worker);
    Advance(now);
    return absl::OkStatus();
  });
}

absl::StatusOr<bool> HostedModel::Claim(const CallId& call, const std::string& key) {
  MutexLock lock(mu_);
  GP_RETURN_IF_ERROR(closed_);
  return claimed_.Once(call, runtime_.clock.Now(), [&] {
    mu_.AssertHeld();
    return claims_.Claim(key, published_);
  });
}

absl::StatusOr<PartClaim> HostedModel::ClaimPart(const CallId& call, const std::string& worker,
                                                 const PartRequest& request) {
  GP_RETURN_IF_ERROR(ValidateName(worker, "a worker's name"));
  MutexLock lock(mu_);
  GP_RETURN_IF_ERROR(closed_);
  const absl::Time now = runtime_.clock.Now();
  Hear(worker, now);
  return parts_.Once(call, now, [&]() -> absl::StatusOr<PartClaim> {
    mu_.AssertHeld();
    GP_RETURN_IF_ERROR(CheckRoomFor(worker, now));
    return claims_.ClaimPart(worker, request, [&](const std::string& holder) {
      mu_.AssertHeld();
      return roster_.IsPresent(holder, settings_.lease, now);
    });
  });
}

std::string HostedModel::Explain() {
  MutexLock lock(mu_);
  return ExplainLocked(runtime_.clock.Now());
}

std::string HostedModel::ExplainLocked(absl::Time now) const {
  if (!AwaitsAssign()) {
    std::string text = ExplainRound(settings_, round_, roster_, now);
    if (awaited_.empty()) return text;
    return text + "; it also waits for the last batches of " +
           QuoteList({awaited_.begin(), awaited_.end()});
  }
  return absl::StrFormat(
      "step %d has its gradients and the model has no optimizer, so it waits for a caller to take "
      "and assign",
      published_);
}

ModelSpec HostedModel::spec() const {
  MutexLock lock(mu_);
  return SpecLocked();
}

ModelSpec HostedModel::SpecLocked() const {
  ModelSpec spec = *spec_;
  spec.settings = settings_;
  PutHyperparameters(bulletin_.hyperparameters(), spec);
  return spec;
}

void HostedModel::SetObserver(std::shared_ptr<ModelObserver> observer) {
  MutexLock lock(mu_);
  observer_ = std::move(observer);
}

ModelInfo HostedModel::Info() {
  Store::Usage usage = engine_->usage();
  ModelInfo info = {
      .spec = spec(), .table_rows = std::move(usage.table_rows), .memory = usage.bytes};
  MutexLock lock(mu_);
  const absl::Time now = runtime_.clock.Now();
  info.step = published_;
  info.steps_per_second = pace_.StepsPerSecond(now);
  info.num_accumulated = round_.count;
  info.num_waiting = static_cast<int64_t>(waiters_.size() + idlers_.size());
  info.accepted = accepted_;
  info.stale = stale_;
  info.waiting_for = ExplainLocked(now);
  info.workers = roster_.Info(now);
  info.epochs = ledger_.counts();
  AddHealth(info, now);
  if (!twins_.warning().empty()) info.warnings.push_back(twins_.warning());
  for (const auto& [name, worker] : roster_.workers()) {
    if (worker.holds_lease && worker.stale_streak >= kStaleStreakWarning) {
      info.warnings.push_back(absl::StrFormat("the last %d pushes of worker %s were all stale",
                                              worker.stale_streak, Quote(name)));
    }
  }
  return info;
}

}  // namespace gradpool
