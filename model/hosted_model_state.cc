// Calls that read or change a model outside of its steps.
#include <algorithm>
#include <utility>

#include "model/hosted_model.h"
#include "spec/comparison.h"
#include "spec/forms.h"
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
    return bulletin_.SetHyperparameters(changes, round_.step);
  });
}

absl::StatusOr<bool> HostedModel::Edit(const CallId& call, EditRequest edit) {
  GP_RETURN_IF_ERROR(checks().CheckEdit(edit.variables));
  const auto held = std::make_shared<Charged<VariableEdit>>(std::move(edit.variables),
                                                            std::move(edit.reservation));
  StrandLock lock(mu_, strand_);
  GP_RETURN_IF_ERROR(closed_);
  return edits_.Once(call, runtime_.clock.Now(), [&]() -> absl::StatusOr<bool> {
    mu_.AssertHeld();
    GP_RETURN_IF_ERROR(ValidateExtras(edit.extras, bulletin_.extras()));
    if (const std::optional<Bookmark>& at = edit.only_at) {
      if (at->incarnation != incarnation() || at->step != published_) return false;
      const std::vector<std::string> edited = bulletin_.Since(at->revision).edited;  // Sorted.
      for (const std::string& name : edit.names) {
        if (std::ranges::binary_search(edited, name)) return false;
      }
    }
    Announce({Decision::Kind::kEdit, call});
    engine_->Edit(held);
    bulletin_.Edit(edit.names, std::move(edit.extras), edit.worker);
    return true;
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

void HostedModel::State(Callback<Charged<ModelState>> done, Charge room, const CallId& call,
                        const std::string& worker) {
  const auto held = std::make_shared<Charge>(std::move(room));
  StrandLock lock(mu_, strand_);
  ModelState decided = {.hyperparameters = bulletin_.hyperparameters(),
                        .data = ledger_.state(),
                        .claims = claims_.ClaimedAfter(worker, published_),
                        .extras = bulletin_.extras()};
  Serve(
      call,
      [held, decided = std::move(decided),
       done = std::move(done)](absl::StatusOr<Store*> store) mutable {
        if (!store.ok()) return done(store.status());
        Charged<ModelState> state = (*store)->State(std::move(*held));
        state.value.hyperparameters = std::move(decided.hyperparameters);
        state.value.data = std::move(decided.data);
        state.value.claims = std::move(decided.claims);
        state.value.extras = std::move(decided.extras);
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
  const HyperparametersByGroup changes = std::exchange(state.hyperparameters, {});
  const Ledger::State data = std::exchange(state.data, {});
  const Claims::Claimed claimed = std::exchange(state.claims, {});
  Extras extras = std::exchange(state.extras, {});
  GP_RETURN_IF_ERROR(Ledger::Validate(data));
  // A retry may find no room for a second copy, and must still hear that the first was loaded.
  const auto prepared = checks().Prepare(std::move(state));

  StrandLock lock(mu_, strand_);
  GP_RETURN_IF_ERROR(closed_);
  const absl::Time now = runtime_.clock.Now();
  return changes_.Once(call, now, [&]() -> absl::Status {
    mu_.AssertHeld();
    GP_ASSIGN_OR_RETURN(const auto loadable, prepared);
    GP_RETURN_IF_ERROR(refusal);
    const bool goes_back = step < published_;
    if (!goes_back) extras.insert(bulletin_.extras().begin(), bulletin_.extras().end());
    GP_RETURN_IF_ERROR(ValidateExtras(extras));
    GP_RETURN_IF_ERROR(claims_.CheckAdd(claimed));
    GP_ASSIGN_OR_RETURN(HyperparametersByGroup hyperparameters,
                        ChangeHyperparameters(*spec_, bulletin_.hyperparameters(), changes));
    Announce({Decision::Kind::kLoad, call});
    engine_->Load(loadable, step, new_incarnation);
    BeginRound(step, now);
    bulletin_.Reset(std::move(hyperparameters), {}, std::move(extras));
    ledger_ = Ledger(data.empty() && !goes_back ? ledger_.state() : data, step);
    awaited_.clear();
    norms_ = NormWatch();
    if (goes_back) claims_.RollBack(step);
    claims_.Add(claimed);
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
