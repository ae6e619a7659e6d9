// The training loop: pushes in, a flush, and the waiters out.
#include "model/hosted_model.h"

#include <cmath>
#include <utility>

#include "base/text/text.h"
#include "spec/hyperparameters.h"
#include "spec/validation.h"

namespace gradpool {

absl::StatusOr<std::shared_ptr<HostedModel>> HostedModel::Create(ModelSpec spec,
                                                                 uint64_t incarnation,
                                                                 const Runtime& runtime) {
  GP_RETURN_IF_ERROR(Validate(spec));
  GP_ASSIGN_OR_RETURN(Charge footprint, Engine::ChargeFor(spec, {}, runtime.budget));
  NamedTensors values = spec.variables;
  for (auto& [name, value] : spec.variables) value = Tensor::Outline(value.dtype(), value.shape());
  return Drive(std::make_shared<Engine>(spec, std::move(values), std::move(footprint), Sharding(),
                                        incarnation, runtime),
               runtime, {});
}

std::shared_ptr<HostedModel> HostedModel::Drive(std::shared_ptr<Engine> engine,
                                                const Runtime& runtime, const Sharding& sharding) {
  std::shared_ptr<HostedModel> model(new HostedModel(std::move(engine), runtime, sharding));
  MutexLock lock(model->mu_);
  model->alarm_.OnRing([weak = std::weak_ptr(model)] {
    const auto self = weak.lock();
    if (self == nullptr) return;
    StrandLock ringing(self->mu_, self->strand_);
    self->alarm_.Clear();
    self->Advance(self->runtime_.clock.Now());
  });
  return model;
}

HostedModel::HostedModel(std::shared_ptr<Engine> engine, const Runtime& runtime,
                         const Sharding& sharding)
    : engine_(std::move(engine)),
      spec_(engine_->spec()),
      strand_(engine_->strand()),
      core_(engine_->core()),
      identity_(core_.state().incarnation),
      origin_(identity_),
      runtime_(runtime),
      announce_(sharding.announce),
      settings_(spec_->settings),
      starting_hyperparameters_(HyperparametersOf(*spec_)),
      bulletin_(*spec_),
      round_{
          .is_first = true, .began = runtime.clock.Now(), .start_quorum = settings_.start_quorum},
      alarm_(runtime.clock),
      verdicts_(round_.began),
      assignments_(round_.began),
      claimed_(round_.began),
      edits_(round_.began),
      parts_(round_.began),
      changes_(round_.began) {
  core_.SetMaxStaleness(settings_.max_staleness);
}

HostedModel::Core::Offer HostedModel::Examine(PushRequest& push) const {
  Core::Offer offer = core_.Check(std::move(push.bundle), std::move(push.reservation));
  offer.gradient.size.Add(push.elsewhere);
  if (offer.shape.ok()) offer.gradient.growth = engine_->GrowthOf(offer.gradient.gradients);
  return offer;
}

absl::StatusOr<std::optional<PushVerdict>> HostedModel::Push(PushRequest push) {
  const std::string worker = push.bundle.worker;
  Core::Offer offer = Examine(push);
  StrandLock lock(mu_, strand_);
  const absl::Time now = runtime_.clock.Now();
  GP_ASSIGN_OR_RETURN(std::optional<PushVerdict> verdict, Decide(push, offer, now));
  if (verdict) verdict->batches = DealAfterPush(worker, push.batches, now);
  WakeIdlers(now);
  return verdict;
}

absl::StatusOr<std::optional<WaitId>> HostedModel::Step(PushRequest push,
                                                        Callback<StepReply> done) {
  std::string worker = push.bundle.worker;
  Core::Offer offer = Examine(push);
  StrandLock lock(mu_, strand_);
  const absl::Time now = runtime_.clock.Now();
  GP_ASSIGN_OR_RETURN(std::optional<PushVerdict> verdict, Decide(push, offer, now));
  // A push that was not added lets go of what it was lent before the answer, and outside the lock.
  if (!offer.gradient.gradients.empty()) strand_.Queue([dropped = std::move(offer.gradient)] {});
  if (!verdict) return std::nullopt;

  auto answer = [verdict = *verdict, done = std::move(done)](absl::StatusOr<Store*> store,
                                                             News news, BatchGrants batches) {
    if (!store.ok()) return done(store.status());
    StepReply reply = {verdict, (*store)->Read()};
    reply.verdict.accepted &= reply.reading.version->incarnation == verdict.incarnation;
    reply.verdict.batches = std::move(batches);
    reply.reading.news = std::move(news);
    done(std::move(reply));
  };
  // A retry may find that the step it was waiting for has been dropped by a load.
  const int64_t min_step = verdict->incarnation == incarnation() ? verdict->next_step : 0;
  const WaitId wait = Park({Waiter::For::kStepOrNewIncarnation, min_step, std::move(worker),
                            std::move(answer), push.call, push.since, std::move(push.batches)},
                           now);
  WakeIdlers(now);
  return wait;
}

absl::StatusOr<std::optional<PushVerdict>> HostedModel::Decide(PushRequest& push,
                                                               Core::Offer& offer, absl::Time now) {
  GP_RETURN_IF_ERROR(closed_);
  GP_ASSIGN_OR_RETURN(const auto* earlier, verdicts_.Find(push.call, now));
  const auto drop_parts = [&] {
    mu_.AssertHeld();
    if (!push.is_preview) Announce({Decision::Kind::kDrop, push.call});
  };
  if (earlier != nullptr) {
    drop_parts();
    return *earlier;
  }
  auto verdict = Admit(push, offer, now);
  if (!verdict.ok()) {
    verdicts_.Remember(push.call, verdict.status(), now);
    ledger_.Free(offer.gradient.worker, push.batches);
    WakeIdlers(now);
  } else if (*verdict) {
    verdicts_.Remember(push.call, **verdict, now);
    if (!(*verdict)->accepted) drop_parts();
  }
  return verdict;
}

absl::StatusOr<std::optional<PushVerdict>> HostedModel::Admit(PushRequest& push, Core::Offer& offer,
                                                              absl::Time now) {
  const std::string worker = offer.gradient.worker;
  const int64_t local_step = push.stamp.local_step;
  GP_RETURN_IF_ERROR(ValidateName(worker, "a worker's name"));
  GP_RETURN_IF_ERROR(CheckRoomFor(worker, now));
  GP_ASSIGN_OR_RETURN(bool fresh, core_.Judge(push.stamp, offer));
  if (fresh) {
    for (const auto& [data, request] : push.batches)
      GP_RETURN_IF_ERROR(ledger_.Check(data, request));
    fresh = ledger_.MayCount(worker, push.batches, [&](const std::string& other) {
      mu_.AssertHeld();
      return awaited_.contains(other);
    });
  }
  PushVerdict verdict = {.accepted = fresh};

  if (fresh) {
    GP_RETURN_IF_ERROR(push.refusal);
    GP_RETURN_IF_ERROR(CheckTurn(worker, local_step));
    GP_RETURN_IF_ERROR(bulletin_.Check(push.riders, local_step));
    GP_RETURN_IF_ERROR(engine_->CheckGrowth(offer.gradient.growth));
    if (push.is_preview) return std::nullopt;
    GP_RETURN_IF_ERROR(CheckSize(offer.gradient, now));

    const double age = static_cast<double>(round_.step) - static_cast<double>(local_step);
    offer.gradient.discount = std::pow(1 + age, -settings_.staleness_discount);
    offer.gradient.is_lent &= !settings_.repeat_pushes;  // Then Step does not wait for the end.
    Announce({.kind = Decision::Kind::kAdd,
              .call = push.call,
              .discount = offer.gradient.discount,
              .outdated = LeaveOutEdited(push, offer.gradient)});
    HearSize(offer.gradient);
    engine_->Add(push.stamp, offer);
    if (round_.count++ == 0) round_.first_gradient = now;
    bulletin_.Ride(std::move(push.riders), local_step, round_.step);
    ledger_.Count(push.batches, round_.step);
    if (twins_.Hear(worker, push.digest)) verdict.warning = twins_.warning();
  } else {
    ledger_.Free(worker, push.batches);
  }
  // One that has read ahead has more of its tail to come.
  if (std::ranges::all_of(push.batches,
                          [](const auto& entry) { return entry.second.kept.empty(); })) {
    awaited_.erase(worker);
  }
  // While an Assign is awaited, a gradient for the published variables would only be stale again.
  verdict.next_step = settings_.repeat_pushes ? published_ : round_.step + (fresh ? 1 : 0);

  ++(fresh ? accepted_ : stale_);
  restored_holders_.erase(worker);
  Hear(worker, now);
  const Worker& record = roster_.Pushed(worker, local_step, fresh, now);
  verdict.stale_streak = record.stale_streak;
  if (observer_) {
    const absl::Time began = record.working_on == local_step ? record.started : now;
    observer_->OnPush(worker, local_step, fresh, began, now);
  }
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

std::vector<std::string> HostedModel::LeaveOutEdited(PushRequest& push, Bundle& bundle) const {
  std::vector<std::string> buffers;
  if (!push.revision) return buffers;
  for (std::string& name : bulletin_.EditedBehind(bundle.worker, *push.revision)) {
    push.riders.extras.erase(name);
    if (!spec_->buffers.contains(name)) continue;
    bundle.gradients.erase(name);
    buffers.push_back(std::move(name));
  }
  return buffers;
}

void HostedModel::Advance(absl::Time now) {
  if (!closed_.ok()) return;
  ExpireRestoredLeases(now);
  const bool can_flush = round_.count > 0 && !AwaitsAssign();
  const absl::Time waiting_since =
      can_flush ? std::max(round_.first_gradient, round_.began) : absl::InfiniteFuture();
  alarm_.NoLaterThan(roster_.Expire(settings_, waiting_since, now));
  if (round_.is_first) round_.start_quorum = StartQuorum(settings_, round_, roster_, now);
  WakeIdlers(now);
  if (!can_flush) return;
  if (round_.is_first && settings_.start_wait) {
    // From then on, a worker that falls silent lowers the quorum.
    const absl::Time waited = round_.first_gradient + *settings_.start_wait;
    alarm_.NoLaterThan(now < waited ? waited : now + settings_.lease);
  }

  round_.quorum_met = HasQuorum(settings_, round_, roster_) ? std::min(round_.quorum_met, now)
                                                            : absl::InfiniteFuture();
  if (AwaitsATail()) return;
  const absl::Time due = FlushTime(settings_, round_, roster_);
  if (due <= now) return Flush(now);
  alarm_.NoLaterThan(due);
}

void HostedModel::Publish(int64_t step) {
  published_ = step;
  ledger_.Publish(step);
}

void HostedModel::Flush(absl::Time now) {
  Parameters::Update update = {round_.step, bulletin_.hyperparameters(), settings_.max_norm};
  Announce({.kind = Decision::Kind::kFlush, .count = round_.count, .update = &update});
  engine_->Flush(round_.count, std::move(update));
  pace_.Stepped(now);
  JudgeSizes(now);
  if (observer_)
    observer_->OnStep(round_.step, round_.count, round_.began, round_.first_gradient, now);
  round_.is_first = false;
  BeginRound(round_.step + 1, now);
  bulletin_.EndStep();
  if (spec_->optimizer) Publish(round_.step);
  AnswerThoseReady(now);
}

void HostedModel::BeginRound(int64_t step, absl::Time now) {
  // A job that only loads or assigns its weights has yet to gather its workers.
  round_ = {
      .step = step, .is_first = round_.is_first, .began = now, .start_quorum = round_.start_quorum};
  twins_.EndStep();
  roster_.BeginStep();
}

WaitId HostedModel::Pull(const std::string& worker, int64_t min_step, Callback<Reading> done,
                         const CallId& call, const Bookmark& since) {
  StrandLock lock(mu_, strand_);
  const absl::Time now = runtime_.clock.Now();
  Hear(worker, now);
  auto answer = [done = std::move(done)](absl::StatusOr<Store*> store, News news,
                                         const BatchGrants&) {
    if (!store.ok()) return done(store.status());
    Reading reading = (*store)->Read();
    reading.news = std::move(news);
    done(std::move(reading));
  };
  return Park({Waiter::For::kStep, min_step, worker, std::move(answer), call, since}, now);
}

WaitId HostedModel::TakeGradient(Callback<TakenGradient> done, const CallId& call) {
  if (spec_->optimizer) {
    done(FailedPrecondition("take is for a model with no optimizer, and this one has %s",
                            OptimizerName(spec_->optimizer->kind)));
    return 0;
  }
  StrandLock lock(mu_, strand_);
  auto answer = [done = std::move(done)](absl::StatusOr<Store*> store, const News&,
                                         const BatchGrants&) {
    store.ok() ? done((*store)->gradient()) : done(store.status());
  };
  return Park({Waiter::For::kGradient, 0, "", std::move(answer), call}, runtime_.clock.Now());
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
  StrandLock lock(mu_, strand_);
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
    Announce({Decision::Kind::kAssign, call});
    engine_->Assign(held);
    const int64_t assigned = round_.step;
    Publish(assigned);
    round_.began = now;
    AnswerThoseReady(now);
    Advance(now);
    return assigned;
  });
}

WaitId HostedModel::Park(Waiter waiter, absl::Time now) {
  verdicts_.Pin(waiter.call);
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
  verdicts_.Unpin(waiter.call, now);
  roster_.Told(waiter.worker, published_, now);
  const bool knows_history = waiter.since.incarnation == incarnation();
  News news = bulletin_.Since(knows_history ? std::optional(waiter.since.revision) : std::nullopt);
  BatchGrants batches = DealAfterPush(waiter.worker, waiter.batches, now);
  news.epochs = ledger_.counts();
  Serve(waiter.call, [answer = std::move(waiter.answer), news = std::move(news),
                      batches = std::move(batches)](absl::StatusOr<Store*> store) mutable {
    answer(std::move(store), std::move(news), std::move(batches));
  });
}

void HostedModel::AnswerThoseReady(absl::Time now) {
  for (auto entry = waiters_.begin(); entry != waiters_.end();) {
    const auto waiter = entry++;
    if (IsReady(waiter->second)) Answer(std::move(waiters_.extract(waiter).mapped()), now);
  }
  WakeIdlers(now);
}

void HostedModel::Serve(const CallId& call, Engine::Task task, size_t bytes) {
  if (!closed_.ok()) {
    return strand_.Queue([task = std::move(task), closed = closed_] { task(closed); });
  }
  if (call.lane != 0) Announce({Decision::Kind::kServe, call});
  engine_->WithStore(std::move(task), bytes);
}

bool HostedModel::Cancel(WaitId wait) {
  decltype(waiters_)::node_type cancelled;  // Destroyed after the lock is released.
  decltype(idlers_)::node_type idler;
  MutexLock lock(mu_);
  if (idler = idlers_.extract(wait); !idler.empty()) {
    roster_.EndWait(idler.mapped().worker, published_, runtime_.clock.Now());
    alarm_.NoLaterThan(runtime_.clock.Now());
    return true;
  }
  cancelled = waiters_.extract(wait);
  if (cancelled.empty()) return false;
  verdicts_.Unpin(cancelled.mapped().call, runtime_.clock.Now());
  return true;
}

void HostedModel::Close(const absl::Status& reason) {
  StrandLock lock(mu_, strand_);
  closed_ = reason;
  alarm_.Clear();
  AnswerThoseReady(runtime_.clock.Now());
}

void HostedModel::Abandon(const absl::Status& reason) {
  Close(reason);
  {
    MutexLock lock(mu_);
    is_gone_ = true;
    Announce({Decision::Kind::kForget});
  }
  engine_->Abandon(reason);
}

}  // namespace gradpool
