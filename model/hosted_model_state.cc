// Calls that read or change a model outside of its steps.
#include <utility>

#include "model/hosted_model.h"
#include "spec/comparison.h"
#include "spec/hyperparameters.h"

namespace gradpool {
namespace {

// Leaves room for more steps than can ever be taken.
constexpr int64_t kMaxLoadedStep = int64_t{1} << 62;

}  // namespace

absl::Status HostedModel::SetHyperparameters(const CallId& call,
                                             const HyperparametersByGroup& changes) {
  MutexLock lock(mu_);
  GP_RETURN_IF_ERROR(closed_);
  return changes_.Once(call, runtime_.clock.Now(), [&]() -> absl::Status {
    mu_.AssertHeld();
    GP_ASSIGN_OR_RETURN(hyperparameters_, ChangeHyperparameters(*spec_, hyperparameters_, changes));
    return absl::OkStatus();
  });
}

absl::Status HostedModel::Reconfigure(const CallId& call, const Settings& values,
                                      const std::vector<std::string>& names) {
  StrandLock lock(mu_, strand_);
  GP_RETURN_IF_ERROR(closed_);
  const absl::Time now = runtime_.clock.Now();
  return changes_.Once(call, now, [&]() -> absl::Status {
    mu_.AssertHeld();
    GP_ASSIGN_OR_RETURN(settings_, MergeSettings(settings_, values, names));
    core_.SetMaxStaleness(settings_.max_staleness);
    Advance(now);
    return absl::OkStatus();
  });
}

void HostedModel::Lookup(const CallId& call, const std::string& worker, NamedTensors ids,
                         bool create, Callback<LookupResult> done) {
  const absl::StatusOr<uint64_t> bytes = checks().CheckLookup(ids);
  if (!bytes.ok()) return done(bytes.status());
  StrandLock lock(mu_, strand_);
  const absl::Time now = runtime_.clock.Now();
  Hear(worker, now);
  roster_.Told(worker, published_, now);
  Serve(
      call,
      [call, ids = std::move(ids), create, done = std::move(done)](absl::StatusOr<Store*> store) {
        store.ok() ? done((*store)->Lookup(call, ids, create)) : done(store.status());
      },
      *bytes);
}

void HostedModel::ImportRows(const CallId& call, std::string table, TableRows rows,
                             std::function<void(absl::Status)> done, Charge room) {
  if (absl::Status status = checks().CheckImport(table, rows); !status.ok()) return done(status);
  const size_t bytes = rows.values.byte_size();
  StrandLock lock(mu_, strand_);
  Serve(
      call,
      [call, table = std::move(table), rows = std::move(rows),
       room = std::make_shared<Charge>(std::move(room)),
       done = std::move(done)](absl::StatusOr<Store*> store) {
        room->Release();
        done(store.ok() ? (*store)->Import(call, table, rows) : store.status());
      },
      bytes);
}

void HostedModel::SizeOfCopy(std::optional<Parameters::Export> rows, Callback<uint64_t> done) {
  StrandLock lock(mu_, strand_);
  Serve(
      {},
      [rows = std::move(rows), done = std::move(done)](absl::StatusOr<Store*> store) {
        if (!store.ok()) return done(store.status());
        const Parameters& parameters = (*store)->parameters();
        done(rows ? parameters.ExportBytes(*rows) : parameters.StateBytes());
      },
      Engine::kMuchWork);
}

void HostedModel::ExportRows(Parameters::Export rows, Callback<Charged<TableRows>> done,
                             Charge room, const CallId& call) {
  const auto held = std::make_shared<Charge>(std::move(room));
  StrandLock lock(mu_, strand_);
  Serve(
      call,
      [held, rows = std::move(rows), done = std::move(done)](absl::StatusOr<Store*> store) {
        store.ok() ? done((*store)->Export(rows, std::move(*held))) : done(store.status());
      },
      Engine::kMuchWork);
}

void HostedModel::State(Callback<Charged<ModelState>> done, Charge room, const CallId& call) {
  const auto held = std::make_shared<Charge>(std::move(room));
  StrandLock lock(mu_, strand_);
  Serve(
      call,
      [held, hyperparameters = hyperparameters_,
       done = std::move(done)](absl::StatusOr<Store*> store) {
        if (!store.ok()) return done(store.status());
        Charged<ModelState> state = (*store)->State(std::move(*held));
        state.value.hyperparameters = hyperparameters;
        done(std::move(state));
      },
      Engine::kMuchWork);
}

absl::Status HostedModel::Load(const CallId& call, ModelState state, uint64_t new_incarnation,
                               const absl::Status& refusal) {
  const int64_t step = state.step;
  if (step < 0 || step > kMaxLoadedStep) {
    return InvalidArgument("the state's step is %d; it must be from 0 to 2^62", step);
  }
  const HyperparametersByGroup changes = std::move(state.hyperparameters);
  state.hyperparameters = {};
  // A retry may find no room for a second copy, and must still hear that the first was loaded.
  const auto prepared = checks().Prepare(std::move(state));

  StrandLock lock(mu_, strand_);
  GP_RETURN_IF_ERROR(closed_);
  const absl::Time now = runtime_.clock.Now();
  return changes_.Once(call, now, [&]() -> absl::Status {
    mu_.AssertHeld();
    GP_ASSIGN_OR_RETURN(const auto loadable, prepared);
    GP_RETURN_IF_ERROR(refusal);
    GP_ASSIGN_OR_RETURN(hyperparameters_, ChangeHyperparameters(*spec_, hyperparameters_, changes));
    Announce({Decision::Kind::kLoad, call});
    engine_->Load(loadable, step, new_incarnation);
    BeginRound(step, now);
    if (step < published_) claims_.ForgetWork();
    published_ = step;
    roster_.ForgetProgress();
    for (auto& [id, waiter] : waiters_) {
      if (waiter.what == Waiter::For::kStepOrNewIncarnation) waiter.min_step = 0;
    }
    AnswerThoseReady(now);
    return absl::OkStatus();
  });
}

}  // namespace gradpool
