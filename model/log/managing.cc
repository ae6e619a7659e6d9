// What reads or changes a model outside of its steps.
#include <algorithm>
#include <utility>

#include "base/text/text.h"
#include "model/log/coordinator.h"
#include "spec/comparison.h"
#include "spec/forms.h"
#include "spec/hyperparameters.h"
#include "spec/tables.h"

namespace gradpool::input {

absl::StatusOr<Done> SetHyperparameters::Decide(Coordinator& model) const {
  GP_RETURN_IF_ERROR(model.job.bulletin.SetHyperparameters(changes, model.job.round.step));
  return Done();
}

absl::StatusOr<Done> Reconfigure::Decide(Coordinator& model) const {
  GP_ASSIGN_OR_RETURN(model.job.settings, MergeSettings(model.job.settings, values, names));
  model.Advance();
  return Done();
}

absl::StatusOr<Done> ReconfigureTable::Decide(Coordinator& model) const {
  Job& job = model.job;
  const auto found = job.tables.find(table);
  if (found == job.tables.end()) {
    return InvalidArgument("there is no table %s; the tables are %s", Quote(table),
                           QuoteKeys(job.tables));
  }
  absl::StatusOr<Table> merged = MergeOptions(found->second, values, names);
  GP_RETURN_IF_ERROR(WithContext(merged.status(), "table " + Quote(table)));
  found->second = *std::move(merged);
  model.Issue({.kind = Order::Kind::kTend, .tables = job.tables});
  job.tend_at = job.now;
  return Done();
}

absl::StatusOr<bool> Edit::Decide(Coordinator& model) const {
  Job& job = model.job;
  GP_RETURN_IF_ERROR(ValidateExtras(extras, job.bulletin.extras()));
  if (only_at) {
    if (only_at->incarnation != job.incarnation || only_at->step != job.published) return false;
    const std::vector<std::string> edited =
        job.bulletin.Since(only_at->revision).edited;  // Sorted.
    for (const std::string& name : names) {
      if (std::ranges::binary_search(edited, name)) return false;
    }
  }
  model.CopyPushes();
  model.Issue({Order::Kind::kChange});
  job.bulletin.Edit(names, extras, worker);
  return true;
}

absl::Status GetState::Decide(Coordinator& model) const {
  const Job& job = model.job;
  GP_RETURN_IF_ERROR(job.closed);
  GP_RETURN_IF_ERROR(model.found().refusal);
  model.Serve(ModelState{.hyperparameters = job.bulletin.hyperparameters(),
                         .data = job.ledger.state(),
                         .claims = job.claims.ClaimedAfter(worker, job.published),
                         .extras = job.bulletin.extras()});
  return absl::OkStatus();
}

absl::StatusOr<Done> Load::Decide(Coordinator& model) const {
  Job& job = model.job;
  // What a state leaves out stays as it is, unless it belongs to steps that the load undoes.
  const bool goes_back = state.step < job.published;
  Extras extras = state.extras;
  if (!goes_back) extras.insert(job.bulletin.extras().begin(), job.bulletin.extras().end());
  GP_RETURN_IF_ERROR(Ledger::Validate(state.data));
  GP_RETURN_IF_ERROR(ValidateExtras(extras));
  GP_RETURN_IF_ERROR(job.claims.CheckAdd(state.claims));
  GP_ASSIGN_OR_RETURN(
      HyperparametersByGroup hyperparameters,
      ChangeHyperparameters(*job.spec, job.bulletin.hyperparameters(), state.hyperparameters));

  model.CopyPushes();
  job.incarnation = incarnation;
  model.Issue({Order::Kind::kChange});
  job.BeginRound(job.published = state.step);
  job.bulletin.Reset(std::move(hyperparameters), {}, std::move(extras));
  job.ledger =
      Ledger(state.data.empty() && !goes_back ? job.ledger.state() : state.data, state.step);
  job.awaited.clear();
  job.health.norms = NormWatch();
  if (goes_back) job.claims.RollBack(state.step);
  job.claims.Add(state.claims);
  job.roster.ForgetProgress();
  model.AnswerThoseReady();
  return Done();
}

absl::Status Save::Decide(Coordinator& model) const {
  if (model.job.is_gone) return model.job.closed;
  model.Serve(model.job.Save(), Order::Kind::kSave);
  return absl::OkStatus();
}

void Reopen::Decide(Coordinator& model) const {
  Job& job = model.job;
  if (job.is_gone) return;
  job.closed = absl::OkStatus();
  job.round.began = job.now;
  for (const std::string& name : job.restored_holders) {
    job.roster.Hear(name, job.now);
    job.roster.GiveLease(name);
  }
  job.restored_leases_end = job.now + job.settings.lease;
  // After Close, a step may be due that no call will come to end.
  if (job.round.count > 0) job.WakeBy(job.now);
}

void Close::Decide(Coordinator& model) const {
  model.job.closed = reason;
  model.AnswerThoseReady();
  if (is_for_good && !std::exchange(model.job.is_gone, true)) model.Issue({Order::Kind::kForget});
}

}  // namespace gradpool::input
