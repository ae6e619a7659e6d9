#include "model/store.h"

#include <utility>

namespace gradpool {

Store::Store(std::shared_ptr<const ModelSpec> spec, NamedTensors values, Charge footprint,
             uint64_t incarnation, Runtime runtime)
    : runtime_(runtime),
      footprint_(std::move(footprint)),
      parameters_(std::move(spec), std::move(values), runtime.executor, runtime.budget),
      versions_(std::make_shared<Versions>(runtime.budget)),
      incarnation_(incarnation),
      table_calls_(runtime.clock.Now()) {
  Publish({});
}

std::map<std::string, int64_t> Store::TableSizes() const {
  MutexLock lock(mu_);
  return table_sizes_;
}

void Store::Apply(BundleSum sum, int64_t count, const Parameters::Update& update) {
  versions_->Withdraw();
  StepSummary summary = parameters_.Apply(std::move(sum), update);
  summary.count = count;
  ++step_;
  Publish(std::move(summary));
}

void Store::Reduce(BundleSum sum, int64_t count, const Parameters::Update& update) {
  gradient_ = parameters_.Reduce(std::move(sum), update);
  gradient_.count = count;
  gradient_.step = step_;
}

void Store::Assign(NamedTensors values) {
  versions_->Withdraw();
  parameters_.Assign(std::move(values));
  ++step_;
  Publish(std::exchange(gradient_, {}));
}

void Store::Load(Parameters::Loadable& state, int64_t step, uint64_t incarnation) {
  versions_->Withdraw();
  parameters_.Load(state);
  step_ = step;
  incarnation_ = incarnation;
  gradient_ = {};
  Publish({});
}

absl::StatusOr<LookupResult> Store::Lookup(const CallId& call, const NamedTensors& ids,
                                           bool create) {
  const absl::Time now = runtime_.clock.Now();
  // Reading again does no harm, but a retry must not count as another sighting.
  const auto earlier = table_calls_.Find(call, now);
  create = create && earlier.ok() && *earlier == nullptr;
  GP_ASSIGN_OR_RETURN(NamedTensors rows, parameters_.Lookup(ids, create, step_));
  if (create) {
    table_calls_.Remember(call, absl::OkStatus(), now);
    NoteTableSizes();
  }
  return LookupResult{step_, std::move(rows)};
}

absl::Status Store::Import(const CallId& call, const std::string& table, const TableRows& rows) {
  const absl::Status status = table_calls_.Once(
      call, runtime_.clock.Now(), [&] { return parameters_.Import(table, rows, step_); });
  NoteTableSizes();
  return status;
}

absl::StatusOr<Charged<TableRows>> Store::Export(const std::string& table, int64_t part,
                                                 int64_t parts, bool with_state,
                                                 Charge room) const {
  Charged<TableRows> rows = {.charge = std::move(room)};
  GP_ASSIGN_OR_RETURN(rows.value, parameters_.Export(table, part, parts, with_state, rows.charge));
  return rows;
}

absl::StatusOr<Charged<ModelState>> Store::State(HyperparametersByGroup hyperparameters,
                                                 Charge room) const {
  Charged<ModelState> state = {.charge = std::move(room)};
  GP_ASSIGN_OR_RETURN(state.value, parameters_.State(state.charge));
  state.value.step = step_;
  state.value.hyperparameters = std::move(hyperparameters);
  return state;
}

void Store::Publish(StepSummary summary) {
  versions_->Publish({{{std::move(summary)}, step_, parameters_.variables()}, incarnation_});
  NoteTableSizes();
}

void Store::NoteTableSizes() {
  auto sizes = parameters_.TableSizes();
  MutexLock lock(mu_);
  table_sizes_.swap(sizes);
}

}  // namespace gradpool
