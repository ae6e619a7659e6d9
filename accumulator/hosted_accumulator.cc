#include "accumulator/hosted_accumulator.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "base/memory/out_of_memory.h"
#include "base/retry.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

// Leaves the counters room to count on.
constexpr int64_t kMaxSavedCount = INT64_MAX / 2;

Tensor Charged(const Tensor& tensor, MemoryBudget& budget) {
  return Tensor::Borrow(
      tensor.dtype(), tensor.shape(), tensor.data(),
      std::make_shared<std::pair<Tensor, Charge>>(tensor, budget.Hold(tensor.byte_size())));
}

}  // namespace

template <typename Kind>
std::shared_ptr<HostedAccumulator<Kind>> HostedAccumulator<Kind>::Create(
    const AccumulatorSpec& spec, uint64_t incarnation, const Runtime& runtime) {
  std::shared_ptr<HostedAccumulator> self(new HostedAccumulator(spec, incarnation, runtime));
  MutexLock lock(self->mu_);
  self->alarm_.OnRing([weak = std::weak_ptr(self)] {
    if (const auto alive = weak.lock()) alive->ExpireResults();
  });
  return self;
}

template <typename Kind>
absl::StatusOr<std::shared_ptr<HostedAccumulator<Kind>>> HostedAccumulator<Kind>::Restore(
    SavedAccumulator saved, uint64_t incarnation, const Runtime& runtime) {
  if (saved.sparse != std::is_same_v<Kind, SparseKind>) {
    return InvalidArgument("the saved accumulator is %s", saved.sparse ? "sparse" : "dense");
  }
  for (const int64_t count : {saved.count, saved.accepted, saved.stale}) {
    if (count < 0 || count > kMaxSavedCount) {
      return InvalidArgument("%d cannot be a number of gradients", count);
    }
  }
  std::shared_ptr<HostedAccumulator> self = Create(saved.spec, incarnation, runtime);
  GP_RETURN_IF_ERROR(self->Fill(std::move(saved), /*must_fit=*/true));
  return self;
}

template <typename Kind>
absl::Status HostedAccumulator<Kind>::Fill(SavedAccumulator saved, bool must_fit) {
  core_.SetStep(saved.step);
  {
    MutexLock lock(mu_);
    accepted_ = saved.accepted;
    stale_ = saved.stale;
  }
  const int64_t count = saved.count;
  if (count == 0) return absl::OkStatus();

  if (saved.sum.dtype() != WideType(saved.spec.dtype)) {
    return InvalidArgument("the sum is %s, and must be %s", Describe(saved.sum),
                           DTypeName(WideType(saved.spec.dtype)));
  }
  GP_ASSIGN_OR_RETURN(auto sum, Kind(spec_, runtime_.executor).Restore(std::move(saved)));
  if (must_fit) GP_RETURN_IF_ERROR(runtime_.budget.CheckRoom(sum.first.byte_size(), "its sum"));
  core_.Resume(count, std::move(sum.first), std::move(sum.second));
  return absl::OkStatus();
}

template <typename Kind>
void HostedAccumulator<Kind>::Save(std::function<void(SavedAccumulator)> done) {
  StrandLock lock(mu_, *strand_);
  SaveLocked(std::move(done));
}

template <typename Kind>
void HostedAccumulator<Kind>::SaveLocked(std::function<void(SavedAccumulator)> done) {
  core_.Peek([self = this->shared_from_this(), accepted = accepted_, stale = stale_,
              done = std::move(done)](const auto& state, const auto* sum) {
    SavedAccumulator saved = {.sparse = std::is_same_v<Kind, SparseKind>,
                              .spec = self->spec_,
                              .step = state.step,
                              .count = state.count,
                              .accepted = accepted,
                              .stale = stale};
    if (sum != nullptr) {
      sum->Save(saved);
      saved.sum = Charged(saved.sum, self->runtime_.budget);
    }
    done(std::move(saved));
  });
}

template <typename Kind>
HostedAccumulator<Kind>::HostedAccumulator(const AccumulatorSpec& spec, uint64_t incarnation,
                                           const Runtime& runtime)
    : spec_(spec),
      runtime_(runtime),
      strand_(std::make_shared<Strand>(runtime.executor)),
      core_(Kind(spec, runtime.executor), incarnation, strand_, runtime.budget),
      admissions_(runtime.clock.Now()),
      step_changes_(runtime.clock.Now()),
      takings_(runtime.clock.Now()),
      alarm_(runtime.clock) {}

template <typename Kind>
absl::StatusOr<std::optional<Admission>> HostedAccumulator<Kind>::Preview(const CallId& call,
                                                                          Stamp stamp,
                                                                          Gradient outline) {
  const auto offer = core_.Check(std::move(outline));
  MutexLock lock(mu_);
  GP_RETURN_IF_ERROR(closed_);
  const absl::Time now = runtime_.clock.Now();
  const absl::StatusOr<bool> fresh = core_.Judge(stamp, offer);
  GP_ASSIGN_OR_RETURN(const auto* earlier, admissions_.Find(call, now));
  if (earlier == nullptr && fresh.value_or(false)) return std::nullopt;
  return admissions_.Once(call, now, [&]() -> absl::StatusOr<Admission> {
    mu_.AssertHeld();
    using Result = absl::StatusOr<Admission>;
    Result admission = fresh.ok() ? Result(Record(/*accepted=*/false)) : Result(fresh.status());
    Announce(effect::Judged{call, admission});
    return admission;
  });
}

template <typename Kind>
absl::StatusOr<Admission> HostedAccumulator<Kind>::Apply(const CallId& call, Stamp stamp,
                                                         Gradient gradient, Charge reservation) {
  auto offer = core_.Check(std::move(gradient), std::move(reservation));
  StrandLock lock(mu_, *strand_);
  GP_RETURN_IF_ERROR(closed_);
  effect::Judged judged = {call};
  const auto judge = [&]() -> absl::StatusOr<Admission> {
    mu_.AssertHeld();
    if (core_.Judge(stamp, offer).value_or(false)) {
      GP_RETURN_IF_ERROR(CheckRoomFor(offer.gradient));
      if (listener_) judged.added = offer.gradient;
    }
    GP_ASSIGN_OR_RETURN(const bool accepted, core_.Apply(stamp, offer));
    return Record(accepted);
  };
  return admissions_.Once(call, runtime_.clock.Now(), [&] {
    mu_.AssertHeld();
    absl::StatusOr<Admission> admission = judged.admission = judge();
    Announce(std::move(judged));
    return admission;
  });
}

template <typename Kind>
absl::Status HostedAccumulator<Kind>::CheckRoomFor(const Gradient& gradient) const {
  // A dense sum has its full size from the first gradient on.
  if (std::is_same_v<Kind, DenseKind> && core_.state().count > 0) return absl::OkStatus();
  const size_t widening = SizeOf(WideType(spec_.dtype)) / SizeOf(spec_.dtype);
  return runtime_.budget.CheckRoom(Kind::ByteSize(gradient) * widening, "its sum");
}

template <typename Kind>
Admission HostedAccumulator<Kind>::Record(bool accepted) {
  ++(accepted ? accepted_ : stale_);
  const auto state = core_.state();
  return {accepted, state.step, state.incarnation};
}

template <typename Kind>
WaitId HostedAccumulator<Kind>::Take(const CallId& call, int64_t required, OnTaken done) {
  StrandLock lock(mu_, *strand_);
  const auto earlier = takings_.Find(call, runtime_.clock.Now());
  absl::Status refusal = closed_.ok() ? earlier.status() : closed_;
  if (required < 1) refusal = InvalidArgument("num_required is %d; it must be 1 or more", required);
  if (!refusal.ok()) {
    Answer(std::move(done), refusal);
    return 0;
  }

  const std::shared_ptr<Taking> taking = *earlier ? **earlier : std::make_shared<Taking>();
  if (taking->result) {
    Answer(std::move(done), *taking->result);
    return 0;
  }
  if (*earlier) {
    waiting_.erase(taking->id);
    Answer(std::move(taking->done), absl::AbortedError("a retry has superseded this call"));
  } else {
    *taking = {call, ++last_take_, required};
    Enqueue(taking);
    Announce(effect::TakeQueued{call, required});
  }
  taking->call = call;
  taking->done = std::move(done);
  return Await(taking);
}

template <typename Kind>
void HostedAccumulator<Kind>::Enqueue(const std::shared_ptr<Taking>& taking) {
  takings_.Remember(taking->call, taking, absl::InfiniteFuture());
  taking->in_core =
      core_.Take(taking->required, [self = this->shared_from_this(), taking](auto sum) {
        self->Deliver(taking, std::move(sum));
      });
}

template <typename Kind>
WaitId HostedAccumulator<Kind>::Await(const std::shared_ptr<Taking>& taking) {
  taking->id = ++last_wait_;
  waiting_.emplace(taking->id, taking);
  return taking->id;
}

template <typename Kind>
void HostedAccumulator<Kind>::Answer(OnTaken done, absl::StatusOr<Gradient> result) {
  if (done) strand_->Queue([done = std::move(done), result = std::move(result)] { done(result); });
}

template <typename Kind>
void HostedAccumulator<Kind>::Deliver(const std::shared_ptr<Taking>& taking,
                                      absl::StatusOr<typename Kind::Sum> sum) {
  using Result = absl::StatusOr<Gradient>;
  Result result =
      UnlessOutOfMemory([&] { return sum.ok() ? Result(sum->Finish()) : Result(sum.status()); });
  OnTaken done;
  {
    MutexLock lock(mu_);
    waiting_.erase(taking->id);
    done = std::exchange(taking->done, nullptr);
    KeepResult(taking, result);
  }
  if (done) done(std::move(result));
}

template <typename Kind>
void HostedAccumulator<Kind>::KeepResult(const std::shared_ptr<Taking>& taking,
                                         absl::StatusOr<Gradient> result) {
  const absl::Time now = runtime_.clock.Now();
  takings_.Remember(taking->call, taking, now);
  taking->result = result;
  // It has consumed nothing, so its retry must wait anew.
  if (IsRetryable(result.status())) takings_.Remember(taking->call, std::nullopt, now);
  if (result.ok() && taking->call.lane != 0) {
    std::shared_ptr<Taking>& latest = unacknowledged_[taking->call.lane];
    if (latest) Discard(*latest);
    latest = taking;
    taking->charge = runtime_.budget.Hold(Kind::ByteSize(*result));
    taking->expires = now + kTakeRetention;
    alarm_.NoLaterThan(taking->expires);
  }
}

template <typename Kind>
bool HostedAccumulator<Kind>::Cancel(WaitId take) {
  StrandLock lock(mu_, *strand_);
  return CancelLocked(take);
}

template <typename Kind>
bool HostedAccumulator<Kind>::CancelLocked(WaitId take) {
  const auto found = waiting_.find(take);
  if (found == waiting_.end() || !core_.Cancel(found->second->in_core)) return false;
  takings_.Remember(found->second->call, std::nullopt, runtime_.clock.Now());
  Announce(effect::TakeCancelled{found->second->number});
  waiting_.erase(found);
  return true;
}

template <typename Kind>
std::string HostedAccumulator<Kind>::Explain(WaitId take) const {
  MutexLock lock(mu_);
  const auto found = waiting_.find(take);
  return core_.Explain(found == waiting_.end() ? 0 : found->second->in_core);
}

template <typename Kind>
void HostedAccumulator<Kind>::Acknowledge(const CallId& call) {
  StrandLock lock(mu_, *strand_);
  const auto found = unacknowledged_.find(call.lane);
  if (found == unacknowledged_.end() || found->second->call.sequence != call.sequence) return;
  Discard(*found->second);
  unacknowledged_.erase(found);
  Announce(effect::Acknowledged{call});
}

template <typename Kind>
void HostedAccumulator<Kind>::Discard(Taking& taking) {
  // Freed on the strand, because a released charge may wake other calls.
  strand_->Queue([result = std::move(taking.result),
                  charge = std::make_shared<Charge>(std::move(taking.charge))] {});
  taking.result = absl::DataLossError(
      "this take was served, but its result is gone: it was acknowledged, or left uncollected for "
      "a minute");
}

template <typename Kind>
void HostedAccumulator<Kind>::ExpireResults() {
  StrandLock lock(mu_, *strand_);
  alarm_.Clear();
  const absl::Time now = runtime_.clock.Now();
  for (auto entry = unacknowledged_.begin(); entry != unacknowledged_.end();) {
    if (entry->second->expires <= now) {
      Discard(*entry->second);
      entry = unacknowledged_.erase(entry);
    } else {
      alarm_.NoLaterThan((entry++)->second->expires);
    }
  }
}

template <typename Kind>
absl::Status HostedAccumulator<Kind>::SetGlobalStep(const CallId& call, int64_t step) {
  MutexLock lock(mu_);
  GP_RETURN_IF_ERROR(closed_);
  return step_changes_.Once(call, runtime_.clock.Now(), [&] {
    mu_.AssertHeld();
    core_.SetStep(step);
    Announce(effect::StepSet{call, step});
    return absl::OkStatus();
  });
}

template <typename Kind>
void HostedAccumulator<Kind>::Close(const absl::Status& reason) {
  StrandLock lock(mu_, *strand_);
  closed_ = reason;
  core_.FailTakes(reason);
  Announce(effect::TakesFailed());
}

template <typename Kind>
AccumulatorInfo HostedAccumulator<Kind>::Info() const {
  MutexLock lock(mu_);
  const auto state = core_.state();
  return {.sparse = std::is_same_v<Kind, SparseKind>,
          .spec = spec_,
          .global_step = state.step,
          .num_accumulated = state.count,
          .num_waiting = state.waiting,
          .accepted = accepted_,
          .stale = stale_};
}

template <typename Kind>
void HostedAccumulator<Kind>::Listen(std::function<void(Effect)> listener) {
  MutexLock lock(mu_);
  listener_ = std::move(listener);
}

template <typename Kind>
void HostedAccumulator<Kind>::Announce(Effect effect) {
  if (listener_) listener_(std::move(effect));
}

template <typename Kind>
void HostedAccumulator<Kind>::Repeat(Effect effect) {
  if (const auto* acknowledged = std::get_if<effect::Acknowledged>(&effect)) {
    // Behind the delivery of its result.
    return strand_->Run(
        [self = this->shared_from_this(), call = acknowledged->call] { self->Acknowledge(call); });
  }
  StrandLock lock(mu_, *strand_);
  const absl::Time now = runtime_.clock.Now();
  if (auto* judged = std::get_if<effect::Judged>(&effect)) {
    admissions_.Find(judged->call, now).IgnoreError();  // It sweeps.
    admissions_.Remember(judged->call, std::optional(judged->admission), now);
    if (judged->admission.ok()) Record(judged->admission->accepted);
    if (!judged->added) return;
    auto offer = core_.Check(std::get<Gradient>(*std::move(judged->added)));
    GP_CHECK(core_.Apply({.local_step = INT64_MAX}, offer).value_or(false));
  } else if (const auto* queued = std::get_if<effect::TakeQueued>(&effect)) {
    takings_.Find(queued->call, now).IgnoreError();
    const auto taking = std::make_shared<Taking>(queued->call, ++last_take_, queued->required);
    Enqueue(taking);
    Await(taking);
  } else if (const auto* cancelled = std::get_if<effect::TakeCancelled>(&effect)) {
    const auto number_of = [](const auto& entry) { return entry.second->number; };
    const auto found = std::ranges::find(waiting_, cancelled->number, number_of);
    if (found != waiting_.end()) CancelLocked(found->first);
  } else if (const auto* set = std::get_if<effect::StepSet>(&effect)) {
    step_changes_.Find(set->call, now).IgnoreError();
    step_changes_.Remember(set->call, absl::OkStatus(), now);
    core_.SetStep(set->step);
  } else {
    core_.FailTakes(Retryable(absl::UnavailableError("its caller has gone")));
  }
}

template <typename Kind>
void HostedAccumulator<Kind>::TakeImage(std::function<void(AccumulatorImage)> done) {
  StrandLock lock(mu_, *strand_);
  std::map<uint64_t, std::shared_ptr<Taking>> takings;
  for (const auto& taking : takings_.replies()) takings[taking->number] = taking;
  for (const auto& [id, taking] : waiting_) takings[taking->number] = taking;
  AccumulatorImage image = {{}, incarnation(), admissions_, step_changes_, {}, last_take_};
  // On the strand, a take has its result if and only if it was served before this moment.
  SaveLocked([self = this->shared_from_this(), takings = std::move(takings),
              image = std::move(image), done = std::move(done)](SavedAccumulator saved) mutable {
    image.saved = std::move(saved);
    {
      MutexLock reading(self->mu_);
      for (const auto& [number, taking] : takings) {
        image.takes.push_back({number, taking->call, taking->required});
        if (!taking->result) continue;
        auto& result = image.takes.back().result.emplace();
        taking->result->ok() ? result = ** taking->result : result = taking->result->status();
      }
    }
    done(std::move(image));
  });
}

template <typename Kind>
absl::StatusOr<std::shared_ptr<HostedAccumulator<Kind>>> HostedAccumulator<Kind>::FromImage(
    AccumulatorImage image, const Runtime& runtime) {
  std::shared_ptr<HostedAccumulator> self = Create(image.saved.spec, image.incarnation, runtime);
  GP_RETURN_IF_ERROR(self->Fill(std::move(image.saved), /*must_fit=*/false));
  StrandLock lock(self->mu_, *self->strand_);
  (self->admissions_ = std::move(image.admissions)).Inherit(runtime.clock.Now());
  (self->step_changes_ = std::move(image.step_changes)).Inherit(runtime.clock.Now());
  self->takings_.Inherit(runtime.clock.Now());
  self->last_take_ = image.last_take;
  for (auto& [number, call, required, result] : image.takes) {
    const auto taking = std::make_shared<Taking>(call, number, required);
    if (!result) {
      self->Enqueue(taking);
      self->Await(taking);
    } else if (result->ok()) {
      self->KeepResult(taking, std::get<Gradient>(**std::move(result)));
    } else {
      self->KeepResult(taking, result->status());
    }
  }
  return self;
}

template class HostedAccumulator<DenseKind>;
template class HostedAccumulator<SparseKind>;

}  // namespace gradpool
