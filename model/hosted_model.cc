// The training loop: pushes in, a flush, and the waiters out.
#include "model/hosted_model.h"

#include <cmath>
#include <utility>

#include "base/text.h"
#include "spec/hyperparameters.h"
#include "spec/validation.h"

namespace gradpool {

absl::StatusOr<Charge> HostedModel::ChargeFor(const ModelSpec& spec, MemoryBudget& budget) {
  const Parameters::Footprint footprint = Parameters::FootprintOf(spec);
  return budget.Store(footprint.stored, footprint.push, "this model");
}

absl::StatusOr<std::shared_ptr<HostedModel>> HostedModel::Create(ModelSpec spec,
                                                                 uint64_t incarnation,
                                                                 Runtime runtime) {
  GP_RETURN_IF_ERROR(Validate(spec));
  GP_ASSIGN_OR_RETURN(Charge footprint, ChargeFor(spec, runtime.budget));
  NamedTensors values = spec.variables;
  for (auto& [name, tensor] : spec.variables) {
    tensor = Tensor::Outline(tensor.dtype(), tensor.shape());
  }
  std::shared_ptr<HostedModel> model(
      new HostedModel(std::make_shared<const ModelSpec>(std::move(spec)), std::move(values),
                      std::move(footprint), incarnation, runtime));
  MutexLock lock(model->mu_);
  model->alarm_.OnRing([weak = std::weak_ptr(model)] {
    const auto self = weak.lock();
    if (self == nullptr) return;
    StrandLock ringing(self->mu_, *self->strand_);
    self->alarm_.Clear();
    self->Advance(self->runtime_.clock.Now());
  });
  return model;
}

HostedModel::HostedModel(std::shared_ptr<const ModelSpec> spec, NamedTensors values,
                         Charge footprint, uint64_t incarnation, Runtime runtime)
    : spec_(std::move(spec)),
      variable_bytes_(Parameters::FootprintOf(*spec_).push),
      runtime_(runtime),
      strand_(std::make_shared<Strand>(runtime.executor)),
      store_(std::make_shared<Store>(spec_, std::move(values), std::move(footprint), incarnation,
                                     runtime)),
      core_(BundleKind(spec_, runtime.executor), incarnation, strand_, runtime.budget),
      settings_(spec_->settings),
      hyperparameters_(HyperparametersOf(*spec_)),
      round_{.is_first = true, .began = runtime.clock.Now()},
      alarm_(runtime.clock),
      verdicts_(round_.began),
      assignments_(round_.began),
      claimed_(round_.began),
      parts_(round_.began),
      changes_(round_.began) {
  core_.SetMaxStaleness(settings_.max_staleness);
}

absl::StatusOr<std::optional<PushVerdict>> HostedModel::Push(PushRequest push) {
  Core::Offer offer = core_.Check(std::move(push.bundle), std::move(push.reservation));
  StrandLock lock(mu_, *strand_);
  return Decide(push, offer, runtime_.clock.Now());
}

absl::StatusOr<std::optional<WaitId>> HostedModel::Step(PushRequest push,
                                                        Callback<StepReply> done) {
  std::string worker = push.bundle.worker;
  Core::Offer offer = core_.Check(std::move(push.bundle), std::move(push.reservation));
  StrandLock lock(mu_, *strand_);
  const absl::Time now = runtime_.clock.Now();
  GP_ASSIGN_OR_RETURN(std::optional<PushVerdict> verdict, Decide(push, offer, now));
  if (!verdict) return std::nullopt;

  auto answer = [verdict = *verdict, done = std::move(done)](absl::StatusOr<Store*> store) {
    if (!store.ok()) return done(store.status());
    StepReply reply = {verdict, (*store)->Read()};
    reply.verdict.accepted &= reply.reading.version->incarnation == verdict.incarnation;
    done(std::move(reply));
  };
  // A retry may find that the step it was waiting for has been dropped by a load.
  const int64_t min_step = verdict->incarnation == incarnation() ? verdict->next_step : 0;
  return Park({Waiter::For::kStepOrNewIncarnation, min_step, std::move(worker), std::move(answer),
               push.call},
              now);
}

absl::StatusOr<std::optional<PushVerdict>> HostedModel::Decide(PushRequest& push,
                                                               Core::Offer& offer, absl::Time now) {
  GP_RETURN_IF_ERROR(closed_);
  GP_ASSIGN_OR_RETURN(const auto* earlier, verdicts_.Find(push.call, now));
  if (earlier != nullptr) return *earlier;
  auto verdict = Admit(push, offer, now);
  if (!verdict.ok()) {
    verdicts_.Remember(push.call, verdict.status(), now);
  } else if (*verdict) {
    verdicts_.Remember(push.call, **verdict, now);
  }
  return verdict;
}

absl::StatusOr<std::optional<PushVerdict>> HostedModel::Admit(PushRequest& push, Core::Offer& offer,
                                                              absl::Time now) {
  const std::string worker = offer.gradient.worker;
  const int64_t local_step = push.stamp.local_step;
  GP_RETURN_IF_ERROR(ValidateName(worker, "a worker's name"));
  GP_ASSIGN_OR_RETURN(const bool fresh, core_.Judge(push.stamp, offer));
  PushVerdict verdict = {.accepted = fresh};

  if (fresh) {
    GP_RETURN_IF_ERROR(CheckTurn(worker, local_step));
    std::optional<HyperparametersByGroup> riding;
    if (!push.hyperparameters.empty()) {
      GP_ASSIGN_OR_RETURN(riding,
                          ChangeHyperparameters(*spec_, hyperparameters_, push.hyperparameters));
    }
    // Once accepted it must be applied, and only the store knows which of its ids are new.
    const uint64_t growth = checks().MostGrowth(offer.gradient.gradients);
    if (growth > 0) {
      GP_RETURN_IF_ERROR(runtime_.budget.CheckRoom(round_.most_growth + growth,
                                                   "a step whose ids may all be new"));
    }
    if (push.is_preview) return std::nullopt;
    round_.most_growth += growth;

    const double age = static_cast<double>(round_.step) - static_cast<double>(local_step);
    offer.gradient.discount = std::pow(1 + age, -settings_.staleness_discount);
    GP_CHECK(core_.Apply(push.stamp, offer).value_or(false));
    if (round_.count++ == 0) round_.first_gradient = now;
    if (riding && !std::exchange(hyperparameters_rode_, true))
      hyperparameters_ = *std::move(riding);
  }
  // While an Assign is awaited, a gradient for the published variables would only be stale again.
  verdict.next_step = settings_.repeat_pushes ? published_ : round_.step + (fresh ? 1 : 0);

  ++(fresh ? accepted_ : stale_);
  Hear(worker, now);
  verdict.stale_streak = roster_.Pushed(worker, local_step, fresh, now).stale_streak;
  Advance(now);
  if (!fresh) roster_.Told(worker, published_, now);
  verdict.step = round_.step;
  verdict.incarnation = incarnation();
  return verdict;
}

absl::Status HostedModel::CheckTurn(const std::string& worker, int64_t local_step) const {
  if (local_step > published_) {
    return InvalidArgument(
        "local_step is %d, but the model has only reached step %d; pass the step that came with "
        "the variables",
        local_step, published_);
  }
  const Worker* known = roster_.Find(worker);
  if (known != nullptr && known->pushed && !settings_.repeat_pushes) {
    return FailedPrecondition(
        "worker %s has already pushed into step %d, and that push still counts. Wait for the next "
        "step, give each worker its own name, or set repeat_pushes",
        Quote(worker), round_.step);
  }
  return absl::OkStatus();
}

void HostedModel::Advance(absl::Time now) {
  if (!closed_.ok()) return;
  const bool can_flush = round_.count > 0 && !AwaitsAssign();
  const absl::Time waiting_since =
      can_flush ? std::max(round_.first_gradient, round_.began) : absl::InfiniteFuture();
  alarm_.NoLaterThan(roster_.Expire(settings_, waiting_since, now));
  if (!can_flush) return;

  round_.quorum_met = HasQuorum(settings_, round_, roster_) ? std::min(round_.quorum_met, now)
                                                            : absl::InfiniteFuture();
  const absl::Time due = FlushTime(settings_, round_, roster_);
  if (due <= now) return Flush(now);
  alarm_.NoLaterThan(due);
}

void HostedModel::Flush(absl::Time now) {
  const bool caller_optimizes = !spec_->optimizer;
  core_.Take(
      round_.count,
      [store = store_, caller_optimizes, count = round_.count,
       update = Parameters::Update{round_.step, hyperparameters_, settings_.max_norm}](auto sum) {
        if (caller_optimizes) return store->Reduce(*std::move(sum), count, update);
        store->Apply(*std::move(sum), count, update);
      },
      variable_bytes_);
  round_.is_first = false;
  BeginRound(round_.step + 1, now);
  if (!caller_optimizes) published_ = round_.step;
  AnswerThoseReady(now);
}

void HostedModel::BeginRound(int64_t step, absl::Time now) {
  // A job that only loads or assigns its weights has yet to gather its workers.
  round_ = {.step = step, .is_first = round_.is_first, .began = now};
  hyperparameters_rode_ = false;
  roster_.BeginStep();
}

WaitId HostedModel::Pull(const std::string& worker, int64_t min_step, Callback<Reading> done) {
  StrandLock lock(mu_, *strand_);
  const absl::Time now = runtime_.clock.Now();
  Hear(worker, now);
  auto answer = [done = std::move(done)](absl::StatusOr<Store*> store) {
    store.ok() ? done((*store)->Read()) : done(store.status());
  };
  return Park({Waiter::For::kStep, min_step, worker, std::move(answer)}, now);
}

WaitId HostedModel::TakeGradient(Callback<TakenGradient> done) {
  if (spec_->optimizer) {
    done(FailedPrecondition("take is for a model with no optimizer, and this one has %s",
                            OptimizerName(spec_->optimizer->kind)));
    return 0;
  }
  StrandLock lock(mu_, *strand_);
  auto answer = [done = std::move(done)](absl::StatusOr<Store*> store) {
    store.ok() ? done((*store)->gradient()) : done(store.status());
  };
  return Park({Waiter::For::kGradient, 0, "", std::move(answer)}, runtime_.clock.Now());
}

absl::StatusOr<int64_t> HostedModel::Assign(const CallId& call, std::optional<int64_t> step,
                                            NamedTensors values, Charge reservation,
                                            uint64_t taken_under) {
  if (spec_->optimizer) {
    return FailedPrecondition(
        "assign is for a model with no optimizer, and this one has %s; use load_state_dict",
        OptimizerName(spec_->optimizer->kind));
  }
  GP_RETURN_IF_ERROR(checks().CheckAssign(values));
  const auto held =
      std::make_shared<Charged<NamedTensors>>(std::move(values), std::move(reservation));
  StrandLock lock(mu_, *strand_);
  GP_RETURN_IF_ERROR(closed_);
  const absl::Time now = runtime_.clock.Now();
  return assignments_.Once(call, now, [&]() -> absl::StatusOr<int64_t> {
    mu_.AssertHeld();
    const bool was_dropped = taken_under != 0 && taken_under != incarnation();
    if (step && (was_dropped || *step != published_ || !AwaitsAssign())) {
      return FailedPrecondition(
          "the gradient that was taken for step %d no longer awaits an assign, and the step is %d; "
          "take again",
          *step, published_);
    }
    if (!AwaitsAssign()) {
      if (round_.count > 0) {
        return FailedPrecondition(
            "assign would pass over pushes that were accepted: %s. Take first", ExplainLocked(now));
      }
      BeginRound(round_.step + 1, now);
      core_.SetStep(round_.step);
    }
    strand_->Queue([store = store_, held] { store->Assign(std::move(held->value)); },
                   variable_bytes_);
    const int64_t assigned = published_ = round_.step;
    round_.began = now;
    AnswerThoseReady(now);
    Advance(now);
    return assigned;
  });
}

WaitId HostedModel::Park(Waiter waiter, absl::Time now) {
  verdicts_.Pin(waiter.push);
  if (IsReady(waiter)) {
    Answer(std::move(waiter), now);
    return 0;
  }
  waiters_.emplace(++last_wait_, std::move(waiter));
  return last_wait_;
}

bool HostedModel::IsReady(const Waiter& waiter) const {
  if (!closed_.ok()) return true;
  return waiter.what == Waiter::For::kGradient ? AwaitsAssign() : waiter.min_step <= published_;
}

void HostedModel::Answer(Waiter waiter, absl::Time now) {
  verdicts_.Unpin(waiter.push, now);
  roster_.Told(waiter.worker, published_, now);
  WithStore(std::move(waiter.answer));
}

void HostedModel::AnswerThoseReady(absl::Time now) {
  for (auto entry = waiters_.begin(); entry != waiters_.end();) {
    const auto waiter = entry++;
    if (IsReady(waiter->second)) Answer(std::move(waiters_.extract(waiter).mapped()), now);
  }
}

void HostedModel::WithStore(std::function<void(absl::StatusOr<Store*>)> task, size_t bytes) {
  strand_->Queue([task = std::move(task), store = store_,
                  closed = closed_] { closed.ok() ? task(store.get()) : task(closed); },
                 bytes);
}

bool HostedModel::Cancel(WaitId wait) {
  decltype(waiters_)::node_type cancelled;  // Destroyed after the lock is released.
  MutexLock lock(mu_);
  cancelled = waiters_.extract(wait);
  if (cancelled.empty()) return false;
  verdicts_.Unpin(cancelled.mapped().push, runtime_.clock.Now());
  return true;
}

void HostedModel::Close(const absl::Status& reason) {
  StrandLock lock(mu_, *strand_);
  closed_ = reason;
  alarm_.Clear();
  AnswerThoseReady(runtime_.clock.Now());
}

}  // namespace gradpool
