// Who is there, and how they share out batches, parts and tasks.
#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/text/text.h"
#include "model/log/coordinator.h"
#include "spec/comparison.h"
#include "spec/hyperparameters.h"
#include "spec/validation.h"

namespace gradpool::input {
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

bool AreOthersTraining(const std::string& worker, const Job& job) {
  return std::ranges::any_of(job.roster.workers(), [&](const auto& entry) {
    const auto& [name, other] = entry;
    if (!job.IsPresent(name)) return false;
    if (job.round.is_first && (other.is_member || other.pushed)) return true;
    // A restored lease says only that its holder was there before.
    const bool has_returned = other.connection != 0 || !job.restored_holders.contains(name);
    return name != worker && other.holds_lease && has_returned;
  });
}

// For a worker on the roster, whose lease has ended.
void Dismiss(const std::string& worker, Job& job) {
  if (job.round.is_first) job.roster.Discharge(worker, job.settings.lease, job.now);
  job.ledger.Forget(worker);
}

// Whether a load or a restore has gone back to before these weights.
bool WasUndone(const Bookmark& weights, const Job& job) {
  return weights.incarnation != 0 && weights.incarnation != job.incarnation &&
         weights.step > job.published;
}

}  // namespace

absl::StatusOr<Join::Answer> Join::Decide(Coordinator& model) const {
  Job& job = model.job;
  HyperparametersByGroup& starting = job.starting_hyperparameters;
  const HyperparametersByGroup given = HyperparametersOf(wanted);
  ModelSpec stored = job.CurrentSpec();
  GP_RETURN_IF_ERROR(CheckJoin(stored, wanted).status());
  if (starting.empty()) starting = given;
  const std::vector<std::string> differences = CompareHyperparameters(stored, starting, given);
  if (!differences.empty() && update) {
    GP_RETURN_IF_ERROR(job.bulletin.SetHyperparameters(Changed(starting, given), std::nullopt));
    starting = given;
  } else if (!differences.empty() && !AreOthersTraining(worker, job)) {
    return FailedPrecondition(
        "it exists at step %d, nobody is training it, and it was started with other "
        "hyperparameters: %s. To go on from its weights with the new ones, open it with "
        "if_exists=\"update\". To start anew, use another name, or remove it with `gradpool "
        "delete`",
        job.published, absl::StrJoin(differences, "; "));
  }
  job.Hear(worker);
  if (job.roster.Find(worker) != nullptr) job.roster.Enlist(worker);
  PutHyperparameters(starting, stored);
  return CheckJoin(stored, wanted);
}

void Heartbeat::Decide(Coordinator& model) const {
  Job& job = model.job;
  job.roster.Prune(job.settings.lease, job.now);
  if (job.CheckRoomFor(worker).ok()) job.roster.Heartbeat(worker, connection, job.now);
}

void Disconnect::Decide(Coordinator& model) const {
  Job& job = model.job;
  if (!job.roster.Disconnect(worker, connection, job.now + job.settings.lease)) return;
  job.claims.Release(worker);
  Dismiss(worker, job);
  model.Advance();
}

absl::StatusOr<Done> Leave::Decide(Coordinator& model) const {
  Job& job = model.job;
  GP_RETURN_IF_ERROR(ValidateName(worker, "a worker's name"));
  if (job.roster.Find(worker) != nullptr) {
    job.roster.Hear(worker, job.now);
    job.roster.EndLease(worker);
    Dismiss(worker, job);
  }
  model.Advance();
  return Done();
}

absl::StatusOr<bool> Claim::Decide(Coordinator& model) const {
  return model.job.claims.Claim(key, model.job.published);
}

absl::StatusOr<PartClaim> ClaimPart::Decide(Coordinator& model) const {
  Job& job = model.job;
  GP_RETURN_IF_ERROR(job.CheckWorker(worker));
  job.Hear(worker);
  return job.claims.ClaimPart(worker, request, std::bind_front(&Job::IsPresent, &job));
}

absl::Status TakeBatches::Decide(Coordinator& model) const { return model.Idle(worker, *this); }
absl::Status BeginTask::Decide(Coordinator& model) const { return model.Idle(worker, *this); }

absl::StatusOr<std::optional<TakenBatches>> TakeBatches::Try(Job& job, absl::Time /*began*/) const {
  GP_RETURN_IF_ERROR(job.ledger.Check(data, batches));
  job.ExpireReaders();
  job.awaited.erase(worker);
  TakenBatches taken = {BatchOutcome::kGranted, job.Deal(worker, data, batches, /*is_out=*/true),
                        job.bookmark()};
  if (!taken.grant.queued.empty() || batches.wanted == 0) return taken;

  const Book& book = job.ledger.Open(data, batches.dataset);
  if (unpushed) {
    const bool is_fresh = *job.freshness().Judge({unpushed->incarnation, unpushed->step}) &&
                          unpushed->step <= job.published &&
                          book.readers().at(worker).kept.Contains(SpanSet(batches.kept));
    taken.outcome = is_fresh ? BatchOutcome::kAwaited : BatchOutcome::kStale;
    if (is_fresh) {
      job.roster.GiveLease(worker);
      job.awaited.insert(worker);
    }
  } else if (book.IsCounted(batches)) {
    taken.outcome = BatchOutcome::kCounted;
  } else if (wait) {
    // Or two workers could each wait for what the other has prefetched of another dataset.
    job.ledger.FreeQueued(worker);
    return std::nullopt;
  } else {
    taken.outcome = BatchOutcome::kBusy;
  }
  return taken;
}

absl::StatusOr<std::optional<TaskClaim>> BeginTask::Try(Job& job, absl::Time began) const {
  if (WasUndone(since, job)) return TaskClaim{false, job.bookmark()};
  GP_ASSIGN_OR_RETURN(const std::string holder,
                      job.claims.BeginTask(key, worker, std::bind_front(&Job::IsPresent, &job)));
  const absl::Time patience_ends = began + job.settings.max_idle;
  if (holder.empty() || holder == worker || !wait || job.now >= patience_ends)
    return TaskClaim{holder == worker, job.bookmark()};
  job.WakeBy(std::min(patience_ends, job.roster.PresentUntil(holder, job.settings.lease, job.now)));
  return std::nullopt;
}

std::string TakeBatches::Explain() const {
  return absl::StrFormat("epoch %d of %s lacks only batches that others hold", batches.epoch,
                         Quote(data));
}

std::string BeginTask::Explain() const { return "another worker is doing the task " + Quote(key); }

absl::StatusOr<Done> EndTask::Decide(Coordinator& model) const {
  Job& job = model.job;
  if (is_finished && !WasUndone(since, job)) {
    GP_RETURN_IF_ERROR(job.claims.FinishTask(key, job.published));
  } else {
    job.claims.AbandonTask(key, worker);
  }
  model.Advance();
  return Done();
}

}  // namespace gradpool::input
