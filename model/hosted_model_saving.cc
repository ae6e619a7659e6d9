// A model into and out of a checkpoint.
#include <utility>

#include "model/hosted_model.h"

namespace gradpool {

absl::StatusOr<std::shared_ptr<HostedModel>> HostedModel::Restore(SavedModel saved,
                                                                  uint64_t incarnation,
                                                                  const Runtime& runtime,
                                                                  const Sharding& sharding) {
  GP_ASSIGN_OR_RETURN(auto engine, Engine::Restore(saved, sharding, incarnation, runtime));
  std::shared_ptr<HostedModel> model = Drive(std::move(engine), runtime, sharding);
  ModelRecords& records = saved.records;
  MutexLock lock(model->mu_);
  model->published_ = model->round_.step = saved.step;
  model->round_.is_first = !records.has_stepped;
  model->origin_ = records.origin;
  model->norms_ = NormWatch(records.norms);
  model->accepted_ = records.accepted;
  model->stale_ = records.stale;
  model->claims_ = std::move(records.claims);
  model->ledger_ = Ledger(records.data, saved.step);
  model->starting_hyperparameters_ = std::move(records.starting_hyperparameters);
  model->bulletin_.Reset(model->bulletin_.hyperparameters(), std::move(records.set_at),
                         std::move(records.extras));
  model->restored_holders_ = {records.lease_holders.begin(), records.lease_holders.end()};
  return model;
}

void HostedModel::Reopen() {
  MutexLock lock(mu_);
  closed_ = absl::OkStatus();
  const absl::Time now = round_.began = runtime_.clock.Now();
  for (const std::string& name : restored_holders_) {
    roster_.Hear(name, now);
    roster_.GiveLease(name);
  }
  restored_leases_end_ = now + settings_.lease;
  // After Close, a step may be due that no call will come to end.
  if (round_.count > 0) alarm_.NoLaterThan(now);
}

void HostedModel::ExpireRestoredLeases(absl::Time now) {
  if (restored_holders_.empty()) return;
  if (now < restored_leases_end_) return alarm_.NoLaterThan(restored_leases_end_);
  // Heartbeats are not enough: a holder may have left after the checkpoint, and still be connected.
  for (const std::string& name : std::exchange(restored_holders_, {})) {
    if (roster_.Find(name) != nullptr) roster_.EndLease(name);
  }
}

bool HostedModel::Freeze(Engine::OnFrozen done) {
  StrandLock lock(mu_, strand_);
  if (is_gone_) return false;
  ModelRecords records = {.has_stepped = !round_.is_first,
                          .accepted = accepted_,
                          .stale = stale_,
                          .claims = claims_,
                          .data = ledger_.state(),
                          .extras = bulletin_.extras(),
                          .starting_hyperparameters = starting_hyperparameters_,
                          .set_at = bulletin_.set_at(),
                          .origin = origin_,
                          .norms = norms_.level()};
  for (const auto& [name, worker] : roster_.workers()) {
    if (worker.holds_lease) records.lease_holders.push_back(name);
  }
  Announce({Decision::Kind::kSave});
  engine_->Freeze([spec = SpecLocked(), records = std::move(records),
                   done = std::move(done)](absl::StatusOr<FrozenModel> frozen) mutable {
    if (frozen.ok()) {
      frozen->saved.spec = std::move(spec);
      frozen->saved.records = std::move(records);
    }
    done(std::move(frozen));
  });
  return true;
}

}  // namespace gradpool
