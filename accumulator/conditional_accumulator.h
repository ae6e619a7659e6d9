// Admission and flush: the rule that everything else in gradpool is built around.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "accumulator/freshness.h"
#include "base/memory/memory_budget.h"
#include "base/memory/out_of_memory.h"
#include "base/status.h"
#include "base/threads/mutex.h"
#include "base/threads/strand.h"
#include "gradpool/shape.h"

namespace gradpool {

// Names a call that waits. 0 names none.
using WaitId = uint64_t;

// Sums the gradients that are fresh, and hands the sum to whoever has waited longest for it.
//
// `Kind` supplies what depends on the type of gradient. Its methods are const and thread-safe, and
// the checks accept outlines, of which they check all but the elements.
//
//   Gradient                      what is added
//   Status CheckType(g)           faults that are reported even for a stale gradient
//   StatusOr<Shape> Validate(g)   all others; returns a shape that a step's gradients must share,
//                                 and may note in `g` what it has measured
//   size_t ByteSize(g)            how much memory adding it visits
//   Sum NewSum()                  an empty sum, which has
//     void Add(g, closed)           assigns the first gradient and adds the others. If `closed`,
//                                   the sum is about to be taken, and may put the work off.
//     size_t byte_size()            the memory to count as stored state
//
// Thread-safe, and no method waits. The mutex guards decisions alone: additions and callbacks are
// queued under it and run on the strand, in the order of the decisions. Invariants:
//  1. The round gets exactly the `count_` gradients accepted since the last take.
//  2. A take runs behind the last addition of its round, so it never sees a part of a gradient.
//  3. Takes are served in the order of their coming. A later one that needs fewer waits too, or a
//     take of many could starve.
template <typename Kind>
class ConditionalAccumulator {
 public:
  using Gradient = typename Kind::Gradient;
  using Sum = typename Kind::Sum;

  // A gradient, and the results of the checks that need no lock.
  struct Offer {
    Gradient gradient;
    absl::Status type;
    absl::StatusOr<Shape> shape;
    Charge reservation;  // Released once the gradient has been added.
  };

  using Taker = std::function<void(absl::StatusOr<Sum>)>;

  struct State {
    uint64_t incarnation;
    int64_t step;
    int64_t count;
    int64_t waiting;
  };

  ConditionalAccumulator(Kind kind, uint64_t incarnation, std::shared_ptr<Strand> strand,
                         MemoryBudget& budget)
      : kind_(std::move(kind)),
        strand_(std::move(strand)),
        budget_(budget),
        incarnation_(incarnation) {}

  // Reads every element, so call it with no lock held.
  static Offer Check(const Kind& kind, Gradient gradient, Charge reservation) {
    absl::Status type = kind.CheckType(gradient);
    absl::StatusOr<Shape> shape = type.ok() ? kind.Validate(gradient) : type;
    return {std::move(gradient), std::move(type), std::move(shape), std::move(reservation)};
  }
  Offer Check(Gradient gradient, Charge reservation = {}) const {
    return Check(kind_, std::move(gradient), std::move(reservation));
  }

  // What Apply would answer now.
  absl::StatusOr<bool> Judge(Stamp stamp, const Offer& offer) const {
    MutexLock lock(mu_);
    return JudgeLocked(stamp, offer);
  }

  // Adds the gradient and serves the takes that it satisfies, or returns false if it is stale. Only
  // on true does anything change, and only then is the offer moved from.
  absl::StatusOr<bool> Apply(Stamp stamp, Offer& offer) {
    StrandLock lock(mu_, *strand_);
    absl::StatusOr<bool> fresh = JudgeLocked(stamp, offer);
    if (!fresh.ok() || !*fresh) return fresh;
    if (count_++ == 0) round_ = std::make_shared<Round>(kind_.NewSum(), *offer.shape, budget_);
    const size_t bytes = kind_.ByteSize(offer.gradient);
    round_->bytes = std::max(round_->bytes, bytes);
    auto term = std::make_shared<Offer>(std::move(offer));
    strand_->Queue([round = round_, term = std::move(term)] { round->Add(*term); }, bytes);
    Serve();
    return true;
  }

  // Changes the sum of the gradients that have been accepted so far, if there are any.
  void Amend(std::function<void(Sum&)> change, size_t bytes = 0) {
    StrandLock lock(mu_, *strand_);
    if (round_ == nullptr) return;
    strand_->Queue(
        [round = round_, change = std::move(change)] {
          if (std::exchange(round->is_spoilt, true)) return;
          change(round->sum);
          round->is_spoilt = false;
          round->stored.ForceResize(round->sum.byte_size());
        },
        bytes);
  }

  // Queues a take of at least `required` gradients, which must be positive. `taker` runs once, on
  // the strand, unless the take is cancelled. `bytes` is the taker's own work, as for Strand.
  WaitId Take(int64_t required, Taker taker, size_t bytes = 0) {
    GP_CHECK(required > 0);
    StrandLock lock(mu_, *strand_);
    const WaitId id = ++last_take_;
    takes_.push_back({id, required, bytes, std::move(taker)});
    Serve();
    return id;
  }

  // Whether the take was still waiting. If so it has consumed nothing.
  bool Cancel(WaitId take) {
    StrandLock lock(mu_, *strand_);
    if (std::erase_if(takes_, [&](const Waiter& w) { return w.id == take; }) == 0) return false;
    Serve();
    return true;
  }

  // Fails every waiting take.
  void FailTakes(const absl::Status& status) {
    StrandLock lock(mu_, *strand_);
    for (Waiter& waiter : takes_) {
      strand_->Queue([taker = std::move(waiter.taker), status] { taker(status); });
    }
    takes_.clear();
  }

  // What a take is waiting for.
  std::string Explain(WaitId take) const {
    MutexLock lock(mu_);
    const auto waiter = std::ranges::find(takes_, take, &Waiter::id);
    if (waiter == takes_.end()) return "the sum is being computed";
    std::string text =
        absl::StrFormat("step %d has %d of %d gradients", step_, count_, waiter->required);
    if (waiter != takes_.begin()) {
      absl::StrAppendFormat(&text, "; %d earlier takes are waiting, the first for %d",
                            std::distance(takes_.begin(), waiter), takes_.front().required);
    }
    return text;
  }

  // Keeps the sum and the takes.
  void SetStep(int64_t step) {
    MutexLock lock(mu_);
    step_ = step;
  }

  // Keeps the step and the takes.
  void DropSum() {
    StrandLock lock(mu_, *strand_);
    strand_->Queue([dropped = std::move(round_)] {});
    count_ = 0;
  }

  // Shows `reader`, on the strand, the state of this moment and its sum, which is null at a count
  // of 0. The sum may change once it has returned.
  void Peek(std::function<void(const State&, const Sum*)> reader) {
    StrandLock lock(mu_, *strand_);
    const State now = {incarnation_, step_, count_, static_cast<int64_t>(takes_.size())};
    strand_->Queue(
        [reader = std::move(reader), now, round = round_] {
          if (round && !round->is_spoilt) return reader(now, &round->sum);
          reader({now.incarnation, now.step, 0, now.waiting}, nullptr);
        },
        round_ ? round_->bytes : 0);
  }

  // Gives a new accumulator the sum of `count` gradients, for which Validate returned `shape`.
  void Resume(int64_t count, Sum sum, Shape shape) {
    auto round = std::make_shared<Round>(std::move(sum), std::move(shape), budget_);
    round->bytes = round->sum.byte_size();
    round->stored.ForceResize(round->bytes);
    MutexLock lock(mu_);
    GP_CHECK(count > 0 && count_ == 0);
    count_ = count;
    round_ = std::move(round);
  }

  State state() const {
    MutexLock lock(mu_);
    return {incarnation_, step_, count_, static_cast<int64_t>(takes_.size())};
  }

 private:
  // One step's gradients. The next step's may arrive while these are still being added.
  struct Round {
    Round(Sum empty, Shape shape, MemoryBudget& budget)
        : shape(std::move(shape)), sum(std::move(empty)), stored(budget.StoreNothing()) {}

    void Add(Offer& term) {
      if (std::exchange(is_spoilt, true)) return;
      const bool last_terms = closed;
      sum.Add(std::move(term.gradient), last_terms);
      is_spoilt = false;
      if (last_terms) {
        unfinished.push_back(std::move(term.reservation));
      } else {
        // A sum that waits for more must not hold the budget that they need in order to arrive.
        stored.ForceResize(sum.byte_size());
        term.reservation.Release();
      }
    }

    const Shape shape;
    size_t bytes = 0;  // Of the largest gradient. Guarded by the accumulator's mutex.
    std::atomic<bool> closed = false;
    // These belong to the strand.
    Sum sum;
    bool is_spoilt = false;  // An addition ran out of memory halfway.
    Charge stored;
    std::list<Charge> unfinished;
  };

  struct Waiter {
    WaitId id;
    int64_t required;
    size_t bytes;
    Taker taker;
  };

  absl::StatusOr<bool> JudgeLocked(Stamp stamp, const Offer& offer) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    absl::StatusOr<bool> fresh = Freshness{incarnation_, step_}.Judge(stamp, offer.type);
    if (!fresh.value_or(false)) return fresh;
    GP_RETURN_IF_ERROR(offer.shape.status());
    if (count_ > 0 && *offer.shape != round_->shape) {
      return InvalidArgument("this gradient has shape %s where those summed in step %d have %s",
                             ToString(*offer.shape), step_, ToString(round_->shape));
    }
    return true;
  }

  // A take leaves the count at 0, so at most one can be served.
  void Serve() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (takes_.empty() || count_ < takes_.front().required) return;
    Waiter& head = takes_.front();
    round_->closed = true;
    const size_t bytes = std::max(round_->bytes, head.bytes);
    strand_->Queue(
        [round = std::move(round_), taker = std::move(head.taker)] {
          round->stored.Release();
          round->is_spoilt ? taker(OutOfMemory()) : taker(std::move(round->sum));
        },
        bytes);
    takes_.pop_front();
    count_ = 0;
    if (step_ < INT64_MAX) ++step_;
  }

  const Kind kind_;
  const std::shared_ptr<Strand> strand_;
  MemoryBudget& budget_;
  const uint64_t incarnation_;

  mutable Mutex mu_;
  int64_t step_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t count_ ABSL_GUARDED_BY(mu_) = 0;
  std::shared_ptr<Round> round_ ABSL_GUARDED_BY(mu_);  // Null while the count is 0.
  std::list<Waiter> takes_ ABSL_GUARDED_BY(mu_);
  WaitId last_take_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace gradpool
