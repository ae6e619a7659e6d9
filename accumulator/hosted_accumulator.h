// A bare accumulator as a server keeps it: safe against retried calls.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "accumulator/conditional_accumulator.h"
#include "accumulator/dense.h"
#include "accumulator/effects.h"
#include "accumulator/reply_cache.h"
#include "accumulator/saved.h"
#include "accumulator/sparse.h"
#include "base/runtime.h"
#include "gradpool/results.h"

namespace gradpool {

// How long a served take's result is kept if it is never acknowledged.
inline constexpr absl::Duration kTakeRetention = absl::Minutes(1);

// Thread-safe. No method waits, and callbacks run with no lock held, perhaps inside the call.
template <typename Kind>
class HostedAccumulator : public std::enable_shared_from_this<HostedAccumulator<Kind>> {
 public:
  using Gradient = typename Kind::Gradient;
  using OnTaken = std::function<void(absl::StatusOr<Gradient>)>;

  // Requires a valid spec.
  static std::shared_ptr<HostedAccumulator> Create(const AccumulatorSpec& spec,
                                                   uint64_t incarnation, const Runtime& runtime);
  // Requires a valid spec too. InvalidArgument if the rest does not fit it or is of the other kind,
  // and ResourceExhausted if there is no room for the sum.
  static absl::StatusOr<std::shared_ptr<HostedAccumulator>> Restore(SavedAccumulator saved,
                                                                    uint64_t incarnation,
                                                                    const Runtime& runtime);

  // Gives `done` the state after the calls made so far, also once it is closed. The budget counts
  // the sum for as long as it is held.
  void Save(std::function<void(SavedAccumulator)> done);

  // Decides on an outline, if that can be done: no value means that the elements are needed.
  absl::StatusOr<std::optional<Admission>> Preview(const CallId& call, Stamp stamp,
                                                   Gradient outline);
  absl::StatusOr<Admission> Apply(const CallId& call, Stamp stamp, Gradient gradient,
                                  Charge reservation = {});

  // `done` runs once, unless the take is cancelled. A retry takes its original's place in the
  // queue, or gets its result, which it must not modify.
  WaitId Take(const CallId& call, int64_t required, OnTaken done);
  // Whether the take was still waiting. If so it has consumed nothing.
  bool Cancel(WaitId take);
  std::string Explain(WaitId take) const;
  // The caller has the result of this take, which need be kept no longer.
  void Acknowledge(const CallId& call);

  absl::Status SetGlobalStep(const CallId& call, int64_t step);

  // Fails the waiting takes, and all later calls, with `reason`.
  void Close(const absl::Status& reason);
  void Reopen() {
    MutexLock lock(mu_);
    closed_ = absl::OkStatus();
  }

  // ---- For a standby ----

  // `listener` hears every effect from now on, in order and under the mutex.
  void Listen(std::function<void(Effect)> listener);
  // For a copy that gets no calls: has the effect that the original's listener heard.
  void Repeat(Effect effect);
  // The state after the calls made so far.
  void TakeImage(std::function<void(AccumulatorImage)> done);
  // It is charged for whether or not there is room.
  static absl::StatusOr<std::shared_ptr<HostedAccumulator>> FromImage(AccumulatorImage image,
                                                                      const Runtime& runtime);

  const AccumulatorSpec& spec() const { return spec_; }
  uint64_t incarnation() const { return core_.state().incarnation; }
  // Without the name.
  AccumulatorInfo Info() const;

 private:
  using Core = ConditionalAccumulator<Kind>;

  // A take from its first attempt until it is acknowledged. Guarded by mu_.
  struct Taking {
    CallId call;
    uint64_t number = 0;
    int64_t required = 0;
    WaitId id = 0;  // Of the latest attempt.
    WaitId in_core = 0;
    OnTaken done;
    std::optional<absl::StatusOr<Gradient>> result;
    Charge charge;
    absl::Time expires;
  };

  HostedAccumulator(const AccumulatorSpec& spec, uint64_t incarnation, const Runtime& runtime);

  absl::Status Fill(SavedAccumulator saved, bool must_fit);
  void SaveLocked(std::function<void(SavedAccumulator)> done) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Announce(Effect effect) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Enqueue(const std::shared_ptr<Taking>& taking) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  WaitId Await(const std::shared_ptr<Taking>& taking) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool CancelLocked(WaitId take) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void KeepResult(const std::shared_ptr<Taking>& taking, absl::StatusOr<Gradient> result)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status CheckRoomFor(const Gradient& gradient) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  Admission Record(bool accepted) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Answer(OnTaken done, absl::StatusOr<Gradient> result) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Deliver(const std::shared_ptr<Taking>& taking, absl::StatusOr<typename Kind::Sum> sum);
  void Discard(Taking& taking) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void ExpireResults();

  const AccumulatorSpec spec_;
  const Runtime runtime_;
  const std::shared_ptr<Strand> strand_;
  Core core_;

  mutable Mutex mu_;  // Before the core's.
  absl::Status closed_ ABSL_GUARDED_BY(mu_);
  ReplyCache<absl::StatusOr<Admission>> admissions_ ABSL_GUARDED_BY(mu_);
  ReplyCache<absl::Status> step_changes_ ABSL_GUARDED_BY(mu_);
  ReplyCache<std::shared_ptr<Taking>> takings_ ABSL_GUARDED_BY(mu_);
  std::map<WaitId, std::shared_ptr<Taking>> waiting_ ABSL_GUARDED_BY(mu_);
  std::map<uint64_t, std::shared_ptr<Taking>> unacknowledged_ ABSL_GUARDED_BY(mu_);  // By lane.
  std::function<void(Effect)> listener_ ABSL_GUARDED_BY(mu_);
  uint64_t last_take_ ABSL_GUARDED_BY(mu_) = 0;
  WaitId last_wait_ ABSL_GUARDED_BY(mu_) = 0;
  Alarm alarm_ ABSL_GUARDED_BY(mu_);
  int64_t accepted_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t stale_ ABSL_GUARDED_BY(mu_) = 0;
};

extern template class HostedAccumulator<DenseKind>;
extern template class HostedAccumulator<SparseKind>;

using HostedDense = HostedAccumulator<DenseKind>;
using HostedSparse = HostedAccumulator<SparseKind>;

}  // namespace gradpool
