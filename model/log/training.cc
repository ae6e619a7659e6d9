// The training loop: pushes in, and reads out.
#include <algorithm>
#include <cmath>
#include <utility>

#include "base/text/text.h"
#include "model/log/coordinator.h"
#include "spec/hyperparameters.h"

namespace gradpool::input {
namespace {

// Fails for a push that is fresh, but that its worker should not have made.
absl::Status CheckTurn(const Push& push, const Job& job) {
  if (push.stamp.local_step > job.published) {
    return InvalidArgument(
        "local_step is %d, but the model has only reached step %d; pass the step that came with "
        "the variables",
        push.stamp.local_step, job.published);
  }
  const Worker* known = job.roster.Find(push.worker);
  if (known != nullptr && known->pushed && !job.settings.repeat_pushes) {
    return FailedPrecondition(
        "worker %s has already pushed into step %d, and that push still counts. Wait for the next "
        "step, give each worker its own name, or set repeat_pushes",
        Quote(push.worker), job.round.step);
  }
  return job.bulletin.Check(push.riders, push.stamp.local_step);
}

// A push is also stale if a step has one of its batches already. That is the promise Counted.
absl::StatusOr<bool> IsFresh(const Push& push, const Job& job, const Findings& found) {
  GP_ASSIGN_OR_RETURN(const bool is_recent, job.freshness().Judge(push.stamp, found.type));
  if (!is_recent) return false;
  for (const auto& [data, request] : push.batches)
    GP_RETURN_IF_ERROR(job.ledger.Check(data, request));
  return job.ledger.MayCount(push.worker, push.batches,
                             [&](const std::string& other) { return job.awaited.contains(other); });
}

// Makes a fresh push count, unless it fails. Returns a warning for its sender, or "".
absl::StatusOr<std::string> Count(const Push& push, Coordinator& model) {
  Job& job = model.job;
  const Findings& found = model.found();
  GP_RETURN_IF_ERROR(found.refusal);
  GP_RETURN_IF_ERROR(CheckTurn(push, job));
  if (push.is_preview) return Undecided();
  if (absl::Status size = found.size.Check(job.settings.max_norm.has_value()); !size.ok()) {
    job.Hear(push.worker);
    job.health.HearOverflow(push.worker, size, job.round.step, job.roster, job.now);
    return size;
  }

  const auto age = static_cast<double>(job.round.step) - static_cast<double>(push.stamp.local_step);
  Order add = {.kind = Order::Kind::kAdd,
               .discount = std::pow(1 + age, -job.settings.staleness_discount),
               .is_awaited = !job.settings.repeat_pushes};
  Bulletin::Riders riders = push.riders;
  // What another worker has edited since must not be undone by values that were computed before.
  const uint64_t revision = push.revision.value_or(job.bulletin.revision());
  for (std::string& name : job.bulletin.EditedBehind(push.worker, revision)) {
    riders.extras.erase(name);
    if (job.spec->buffers.contains(name)) add.outdated.push_back(std::move(name));
  }
  model.Issue(std::move(add));
  model.NoteUncopied(push);
  if (job.round.count++ == 0) job.round.first_gradient = job.now;
  job.round.weight += push.weight;
  job.round.changes = std::max(job.round.changes, push.changes);
  job.bulletin.Ride(std::move(riders), push.stamp.local_step, job.round.step);
  job.ledger.Count(push.batches, job.round.step);
  return job.health.Hear(push.worker, std::sqrt(found.size.squares), push.weight, push.digest);
}

absl::StatusOr<PushVerdict> Admit(const Push& push, Coordinator& model) {
  Job& job = model.job;
  GP_RETURN_IF_ERROR(job.CheckWorker(push.worker));
  GP_ASSIGN_OR_RETURN(const bool fresh, IsFresh(push, job, model.found()));
  PushVerdict verdict = {
      .accepted = fresh,
      .incarnation = job.incarnation,
      .has_target_weight = job.settings.target_weight && !job.settings.repeat_pushes};
  if (fresh) {
    GP_ASSIGN_OR_RETURN(verdict.warning, Count(push, model));
  } else {
    job.ledger.Free(push.worker, push.batches);
  }
  // A worker that has read ahead has more of its tail to come.
  if (std::ranges::all_of(push.batches, [](const auto& data) { return data.second.kept.empty(); }))
    job.awaited.erase(push.worker);
  // While an Assign is awaited, a gradient for the published variables would only be stale again.
  verdict.next_step = job.settings.repeat_pushes ? job.published : job.round.step + (fresh ? 1 : 0);

  ++(fresh ? job.accepted : job.stale);
  job.restored_holders.erase(push.worker);
  job.Hear(push.worker);
  const int64_t local_step = push.stamp.local_step;
  const Worker& worker = job.roster.Pushed(push.worker, local_step, fresh, job.now);
  verdict.stale_streak = worker.stale_streak;
  if (ModelObserver* observer = model.observer()) {
    const absl::Time began = worker.working_on == local_step ? worker.started : job.now;
    observer->OnPush(push.worker, local_step, fresh, began, job.now);
  }
  model.Advance();
  if (!fresh) job.roster.Told(push.worker, job.published, job.now);
  verdict.step = job.round.step;
  return verdict;
}

// The retry is looked for before the step is judged. Otherwise an accepted push whose reply was
// lost would hear "stale", and be computed again.
absl::StatusOr<PushVerdict> AdmitOnce(const Push& push, Coordinator& model) {
  return model.Once([&] {
    absl::StatusOr<PushVerdict> verdict = Admit(push, model);
    if (!verdict.ok() && !IsUndecided(verdict.status())) {
      model.job.ledger.Free(push.worker, push.batches);
      model.WakeIdlers();
    }
    return verdict;
  });
}

}  // namespace

absl::Status Push::Decide(Coordinator& model) const {
  GP_ASSIGN_OR_RETURN(PushVerdict verdict, AdmitOnce(*this, model));
  if (verdict.accepted) model.CopyPushes();
  verdict.batches = model.job.DealAfterPush(worker, batches);
  model.AnswerNow(std::move(verdict));
  model.WakeIdlers();
  return absl::OkStatus();
}

absl::StatusOr<Report::Answer> Report::Decide(Coordinator& model) const {
  Job& job = model.job;
  GP_RETURN_IF_ERROR(job.CheckWorker(worker));
  if (!(weight >= 0)) return InvalidArgument("weight is %g, and must be at least 0", weight);
  // Whatever is amiss with the sum, its push will be told.
  const bool can_grow = *job.freshness().Judge(stamp) && stamp.local_step <= job.published &&
                        job.settings.target_weight && !job.settings.repeat_pushes;
  job.Hear(worker);
  job.restored_holders.erase(worker);
  const Worker& reporter = job.roster.Reported(worker, can_grow ? weight : 0, job.now);
  Answer answer = {
      !can_grow || reporter.pushed || reporter.sum.is_closed ||
      HasSummedEnough(reporter, *job.settings.target_weight, job.round, job.roster, job.now)};
  if (answer.is_enough) job.roster.CloseSum(worker);
  // Otherwise the push that follows gets the batches.
  if (!answer.is_enough || weight == 0) answer.batches = job.DealAfterPush(worker, batches);
  model.Advance();
  return answer;
}

absl::Status Step::Decide(Coordinator& model) const {
  const int64_t accepted = model.job.accepted;
  GP_ASSIGN_OR_RETURN(PushVerdict verdict, AdmitOnce(push, model));
  if (model.job.accepted == accepted) model.Issue({Order::Kind::kDrop});
  model.Park({.min_step = verdict.next_step,
              .worker = push.worker,
              .since = since,
              .verdict = std::move(verdict),
              .batches = push.batches});
  model.WakeIdlers();
  return absl::OkStatus();
}

absl::Status Pull::Decide(Coordinator& model) const {
  GP_RETURN_IF_ERROR(model.found().refusal);
  model.job.Hear(worker);
  model.Park({.min_step = min_step, .worker = worker, .since = since});
  return absl::OkStatus();
}

absl::Status Serve::Decide(Coordinator& model) const {
  Job& job = model.job;
  GP_RETURN_IF_ERROR(job.closed);
  GP_RETURN_IF_ERROR(model.found().refusal);
  job.Hear(worker);
  job.roster.Told(worker, job.published, job.now);
  model.Serve(Done());
  return absl::OkStatus();
}

absl::Status TakeGradient::Decide(Coordinator& model) const {
  if (const std::optional<Optimizer>& optimizer = model.job.spec->optimizer) {
    return FailedPrecondition("take is for a model with no optimizer, and this one has %s",
                              OptimizerName(optimizer->kind));
  }
  GP_RETURN_IF_ERROR(model.found().refusal);
  model.Park({Coordinator::Read::For::kGradient});
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Assign::Decide(Coordinator& model) const {
  Job& job = model.job;
  const bool was_dropped = taken_under != 0 && taken_under != job.incarnation;
  if (step && (was_dropped || *step != job.published || !job.AwaitsAssign())) {
    return FailedPrecondition(
        "the gradient that was taken for step %d no longer awaits an assign, and the step is %d; "
        "take again",
        *step, job.published);
  }
  if (!job.AwaitsAssign()) {
    if (job.round.count > 0) {
      return FailedPrecondition("assign would pass over pushes that were accepted: %s. Take first",
                                job.Explain(job.now));
    }
    job.BeginRound(job.round.step + 1);
  }
  model.Issue({Order::Kind::kChange});
  const int64_t assigned = job.round.step;
  job.Publish(assigned);
  job.round.began = job.now;
  model.AnswerThoseReady();
  model.Advance();
  return assigned;
}

}  // namespace gradpool::input
