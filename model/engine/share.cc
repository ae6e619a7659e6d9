#include "model/engine/share.h"

#include <utility>

namespace gradpool {

Share::Share(std::shared_ptr<const ModelSpec> spec, NamedTensors values, Charge footprint,
             uint64_t incarnation, const Runtime& runtime)
    : runtime_(runtime),
      footprint_(std::move(footprint)),
      changes_(runtime.budget.StoreNothing()),
      parameters_(std::move(spec), std::move(values), runtime.executor, runtime.budget),
      versions_(std::make_shared<Versions>(runtime.budget)),
      incarnation_(incarnation),
      table_calls_(runtime.clock.Now()) {
  Publish({});
}

Share::Usage Share::usage() const {
  MutexLock lock(mu_);
  return usage_;
}

void Share::Flush(Parameters::Ending& ending, int64_t count, std::optional<double> norm) {
  if (!parameters_.layout().spec().optimizer) {
    gradient_ = parameters_.Reduce(ending, norm);
    gradient_.count = count;
    gradient_.step = step_;
    return;
  }
  BeginChange();
  std::optional<Changes> changes;
  StepSummary summary = parameters_.ApplyNoting(ending, norm, changes);
  summary.count = count;
  ++step_;
  Publish(std::move(summary), std::move(changes));
}

void Share::Assign(NamedTensors values) {
  BeginChange();
  parameters_.Assign(std::move(values));
  ++step_;
  Publish(std::exchange(gradient_, {}));
}

void Share::Edit(VariableEdit edit) {
  BeginChange();
  parameters_.Edit(std::move(edit));
  Publish(summary_);
}

void Share::Load(Parameters::Loadable& state, int64_t step, uint64_t incarnation) {
  BeginChange();
  parameters_.Load(state);
  step_ = step;
  incarnation_ = incarnation;
  gradient_ = {};
  Publish({});
}

absl::StatusOr<LookupResult> Share::Lookup(const CallId& call, const NamedTensors& ids,
                                           LookupRules rules, Parameters::Allocate allocate) {
  const absl::Time now = runtime_.clock.Now();
  // Reading again does no harm, but a retry must not count as another sighting.
  const auto earlier = table_calls_.Find(call, now);
  rules.create &= earlier.ok() && *earlier == nullptr;
  GP_ASSIGN_OR_RETURN(LookupResult result, parameters_.Lookup(ids, rules, step_, allocate,
                                                              [this] { is_changing_ = true; }));
  is_changing_ = false;
  if (rules.create) {
    table_calls_.Remember(call, absl::OkStatus(), now);
    NoteUsage();
  }
  result.incarnation = incarnation_;
  return result;
}

absl::Status Share::ChangeRowsOnce(const CallId& call, absl::FunctionRef<absl::Status()> change) {
  is_changing_ = true;
  const absl::Status status = table_calls_.Once(call, runtime_.clock.Now(), change);
  is_changing_ = false;
  NoteUsage();
  return status;
}

absl::Status Share::Import(const CallId& call, const std::string& table, const TableRows& rows) {
  return ChangeRowsOnce(call, [&] { return parameters_.Import(table, rows, step_); });
}

absl::Status Share::Delete(const CallId& call, const std::string& table, const Tensor& ids) {
  return ChangeRowsOnce(call, [&] {
    parameters_.TableNamed(table).Delete(ids.values<int64_t>());
    return absl::OkStatus();
  });
}

void Share::KeepToMaxRows() {
  is_changing_ = true;
  parameters_.KeepToMaxRows();
  is_changing_ = false;
  NoteUsage();
}

void Share::Tend(const std::map<std::string, Table>& options) {
  is_changing_ = true;
  parameters_.Tend(options);
  is_changing_ = false;
  NoteUsage();
}

ModelState Share::State() const {
  ModelState state = parameters_.State();
  state.step = step_;
  return state;
}

Parameters::Tables Share::Freeze(SavedModel& saved, Charge& charge, SnapshotFor whom) {
  saved.step = step_;
  return parameters_.Freeze(saved, charge, whom);
}

absl::Status Share::Restore(SavedModel& saved) {
  GP_RETURN_IF_ERROR(parameters_.Restore(saved));
  step_ = saved.step;
  BeginChange();
  Publish({});
  return absl::OkStatus();
}

absl::Status Share::RestoreBatch(const std::string& table, const TableRows& rows, bool has_room) {
  GP_RETURN_IF_ERROR(parameters_.RestoreBatch(table, rows, step_, has_room));
  NoteUsage();
  return absl::OkStatus();
}

Share::Unsaved Share::unsaved() const {
  Unsaved unsaved = {incarnation_, summary_, gradient_, parameters_.reduced(), table_calls_};
  for (const auto& [name, table] : parameters_.layout().spec().tables)
    unsaved.tables[name] = parameters_.TableNamed(name).unsaved();
  return unsaved;
}

void Share::RestoreUnsaved(Unsaved unsaved) {
  incarnation_ = unsaved.incarnation;
  gradient_ = std::move(unsaved.gradient);
  if (unsaved.reduced) parameters_.RestoreReduced(*std::move(unsaved.reduced));
  table_calls_ = std::move(unsaved.table_calls);
  table_calls_.Inherit(runtime_.clock.Now());
  for (const auto& [name, own] : unsaved.tables) parameters_.TableNamed(name).RestoreUnsaved(own);
  BeginChange();
  Publish(std::move(unsaved.summary));
}

void Share::NoteUsage() {
  Usage usage = {parameters_.TableSizes(), footprint_.bytes() + parameters_.TableBytes()};
  MutexLock lock(mu_);
  std::swap(usage_, usage);
}

void Share::BeginChange() {
  is_changing_ = true;
  versions_->Withdraw();
}

void Share::Publish(StepSummary summary, std::optional<Changes> changes) {
  changes_.ForceResize(changes ? changes->bytes : 0);
  summary_ = std::move(summary);
  parameters_.SetStep(step_);
  versions_->Publish({summary_, step_, {}, incarnation_, std::move(changes)},
                     parameters_.variables());
  is_changing_ = false;
  NoteUsage();
}

}  // namespace gradpool
