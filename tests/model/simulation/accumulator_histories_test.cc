// Plays random histories on a bare accumulator and on a plain reference, and compares them after
// every event.
#include <gtest/gtest.h>

#include <deque>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "accumulator/hosted_accumulator.h"
#include "tests/model/simulation/network.h"
#include "tests/support/fake_runtime.h"

namespace gradpool::simulation {
namespace {

using enum absl::StatusCode;

constexpr int kAccumulatorEvents = 80;
constexpr uint64_t kIncarnation = 7;
const std::string kName = "g";

struct Offer {
  enum class Flaw { kNone, kDType, kShape };

  Stamp stamp;
  Values gradient;
  Flaw flaw = Flaw::kNone;
};

// One take, over all the attempts at it.
struct Taking {
  int64_t required;
  WaitPtr wait;  // Of the latest attempt, if that was queued.
  std::optional<Answer> result;
};

struct ReferenceAccumulator {
  Answer Apply(const Offer& offer, bool is_preview) {
    const bool is_ours = offer.stamp.incarnation == kIncarnation;
    if (is_ours && offer.flaw == Offer::Flaw::kDType) return {kInvalidArgument};
    const bool fresh = is_ours && offer.stamp.local_step >= step;
    if (fresh) {
      if (offer.flaw == Offer::Flaw::kShape) return {kInvalidArgument};
      if (is_preview) return {.undecided = true};
      gradients.push_back(offer.gradient);
      Serve();
    }
    return {.accepted = fresh, .incarnation = kIncarnation, .step = step};
  }

  void Serve() {
    if (queue.empty() || std::ssize(gradients) < queue.front()->required) return;
    Values sum;
    Values terms;
    for (const Values& gradient : gradients) {
      for (const auto& [cell, value] : gradient) {
        sum[cell] += value;
        ++terms[cell];
      }
    }
    for (auto& [cell, value] : sum) value /= averages ? terms[cell] : 1;
    Taking& head = *queue.front();
    head.wait->expected = head.result = {.values = sum};
    queue.pop_front();
    gradients.clear();
    ++step;
  }

  const bool averages;
  int64_t step = 0;
  std::vector<Values> gradients;
  std::deque<Taking*> queue;
};

template <typename Kind>
class AccumulatorWorld {
 public:
  explicit AccumulatorWorld(History& history)
      : history_(history),
        reference_{history.Percent(50)},
        accumulator_(HostedAccumulator<Kind>::Create(
            {DType::kFloat64, Shape{kRows, 1},
             reference_.averages ? Reduction::kMean : Reduction::kSum},
            kIncarnation, fake_.runtime())) {
    history.Log(reference_.averages ? "mean" : "sum");
  }

  void Play() {
    for (int event = 0; event < kAccumulatorEvents && !history_.failed(); ++event) {
      if (history_.Percent(2)) LetResultsExpire();
      history_.Percent(8) ? Crowd() : Act();
      fake_.executor.RunAll();
      CheckAnswers(history_, waits_, /*at_rest=*/true);
    }
    End();
  }

 private:
  static constexpr bool kSparse = std::is_same_v<Kind, SparseKind>;
  using TakingPtr = std::shared_ptr<Taking>;

  void Act() {
    using W = AccumulatorWorld;
    history_.Act(*this, {{40, &W::Apply},
                         {14, &W::Take},
                         {14, &W::Retry},
                         {12, &W::DeliverLate},
                         {6, &W::Cancel},
                         {6, &W::Acknowledge},
                         {2, &W::SetStep}});
    const AccumulatorInfo info = accumulator_->Info();
    history_.ExpectSame(
        absl::StrCat(info.global_step, " ", info.num_accumulated, " ", info.num_waiting),
        absl::StrCat(reference_.step, " ", reference_.gradients.size(), " ",
                     reference_.queue.size()),
        "step, count and waiters");
  }

  // Acts from inside a callback, which holds up all sums and answers as a slow thread would.
  void Crowd() {
    history_.Reached("sums fall behind");
    accumulator_->Take({}, 0, [this](const auto& /*refusal*/) {
      for (int64_t left = history_.Between(2, 12); left > 0; --left) Act();
    });
    history_.Log("sums catch up");
  }

  void Apply() {
    Offer offer = {{kIncarnation, reference_.step},
                   RandomRows(history_, kName, kSparse ? 50 : 100)};
    if (history_.Percent(30)) offer.stamp.local_step += history_.Between(-2, 2);
    if (history_.Percent(4)) ++offer.stamp.incarnation;
    if (history_.Percent(8)) offer.flaw = static_cast<Offer::Flaw>(history_.Between(1, 2));
    const std::string text = absl::StrCat(
        "apply incarnation=", offer.stamp.incarnation, " local_step=", offer.stamp.local_step,
        " flaw=", static_cast<int>(offer.flaw), ToString(offer.gradient));
    network_.Call(history_.Between(1, 3), text, /*has_payload=*/true,
                  [=, this, once = Once()](const Arrival& arrival) mutable {
                    const Answer actual = Submit(arrival, offer);
                    const auto decide = [&] { return reference_.Apply(offer, arrival.is_preview); };
                    Compare(history_, actual, once.Expected(history_, arrival, actual, decide),
                            arrival.name);
                  });
  }

  Answer Submit(const Arrival& arrival, const Offer& offer) {
    IndexedSlices slices = ToSlices(offer.gradient, kName);
    Tensor& values = slices.values;
    if (offer.flaw == Offer::Flaw::kDType) values = values.Cast(DType::kFloat32);
    if (offer.flaw == Offer::Flaw::kShape)
      values = Tensor::Zeros(values.dtype(), {values.size(), 2});
    auto gradient = std::get<typename Kind::Gradient>(kSparse ? Gradient(std::move(slices))
                                                              : Gradient(std::move(values)));
    using Result = absl::StatusOr<std::optional<Admission>>;
    const Result result =
        arrival.is_preview
            ? accumulator_->Preview(arrival.id, offer.stamp, OutlineOf(gradient))
            : Result(accumulator_->Apply(arrival.id, offer.stamp, std::move(gradient),
                                         fake_.budget->Hold(1000)));
    if (!result.ok()) return {result.status().code()};
    if (!*result) return {.undecided = true};
    const auto [accepted, step, incarnation] = **result;
    return {.accepted = accepted, .incarnation = incarnation, .step = step};
  }

  void Take() {
    const TakingPtr taking = takings_.emplace_back(new Taking{history_.Between(1, 4)});
    network_.Call(history_.Between(4, 6), absl::StrCat("take ", taking->required),
                  /*has_payload=*/false,
                  [=, this](const Arrival& arrival) { OnTake(arrival, *taking); });
  }

  void OnTake(const Arrival& arrival, Taking& taking) {
    const WaitPtr wait = waits_.emplace_back(new Wait{arrival.name});
    wait->id = accumulator_->Take(arrival.id, taking.required, [=, this, &taking](auto result) {
      Answer& answer = wait->answers.emplace_back(Answer{result.status().code()});
      if (!result.ok()) return;
      AddTo(answer.values, kName, *result);
      received_.emplace_back(arrival.id, &taking);
    });
    if (arrival.is_overtaken) {
      wait->expected = {kAborted};
      return;
    }

    const WaitPtr earlier = std::exchange(taking.wait, wait);
    if (earlier) earlier->superseded = true;
    if (taking.result) {
      history_.Reached(taking.result->code == kOk ? "a served take is retried"
                                                  : "a take is retried too late");
      wait->expected = taking.result;
    } else if (earlier) {
      history_.Reached("a waiting take is retried");
      earlier->expected = {kAborted};
    } else {
      reference_.queue.push_back(&taking);
      reference_.Serve();
    }
  }

  void Cancel() {
    if (waits_.empty()) return;
    const bool aim = !reference_.queue.empty() && history_.Percent(70);
    const WaitPtr wait = aim ? reference_.queue.front()->wait : history_.OneOf(waits_);
    history_.Log("cancel " + wait->name);
    history_.Expect(accumulator_->Cancel(wait->id) == wait->is_parked(),
                    "only a queued take is cancelled");
    if (!wait->is_parked()) return;
    history_.Reached("a take is cancelled");
    wait->cancelled = true;
    const auto place = std::ranges::find(reference_.queue, wait, &Taking::wait);
    (*place)->wait = nullptr;
    reference_.queue.erase(place);
    reference_.Serve();
  }

  void Acknowledge() {
    if (received_.empty()) return;
    const auto [id, taking] = received_.back();
    history_.Log(absl::StrCat("call ", id.lane, ".", id.sequence, " is acknowledged"));
    accumulator_->Acknowledge(id);
    taking->result = {kDataLoss};
  }

  void SetStep() {
    const int64_t step = history_.Between(-2, reference_.step + 2);
    network_.Call(7, absl::StrCat("set step ", step), /*has_payload=*/false,
                  [=, this, once = Once()](const Arrival& arrival) mutable {
                    const Answer actual = {accumulator_->SetGlobalStep(arrival.id, step).code()};
                    const auto decide = [&] {
                      reference_.step = step;
                      return Answer();
                    };
                    Compare(history_, actual, once.Expected(history_, arrival, actual, decide),
                            arrival.name);
                  });
  }

  void LetResultsExpire() {
    // A history stays within the time for which replies are kept.
    if (fake_.clock.Now() + kTakeRetention >= began_ + kReplyRetention) return;
    history_.Log("results expire");
    fake_.clock.Advance(kTakeRetention);
    for (const TakingPtr& taking : takings_) {
      if (taking->result) taking->result = {kDataLoss};
    }
    history_.Expect(fake_.budget->usage().in_flight == 0, "Bounded: nothing stays in flight");
  }

  void Retry() { network_.Retry(); }
  void DeliverLate() { network_.DeliverLate(); }

  void End() {
    history_.Log("the accumulator is closed");
    accumulator_->Close(absl::UnavailableError("closed"));
    for (Taking* taking : reference_.queue) taking->wait->expected = {kUnavailable};
    accumulator_.reset();
    fake_.executor.RunAll();
    CheckAnswers(history_, waits_, /*at_rest=*/true);
    const MemoryBudget::Usage usage = fake_.budget->usage();
    history_.Expect(usage.stored == 0 && usage.in_flight == 0, "all memory is given back");
  }

  History& history_;
  test::FakeRuntime fake_;
  const absl::Time began_ = fake_.clock.Now();
  ReferenceAccumulator reference_;
  std::shared_ptr<HostedAccumulator<Kind>> accumulator_;
  Network network_{history_};
  std::vector<TakingPtr> takings_;
  std::vector<WaitPtr> waits_;
  std::vector<std::pair<CallId, Taking*>> received_;
};

template <typename Kind>
void PlayAccumulatorHistories() {
  PlayHistories(
      500, [](History& history) { AccumulatorWorld<Kind>(history).Play(); },
      {"a push is cut after its header", "a call is repeated", "an overtaken call is turned away",
       "sums fall behind", "a take is cancelled", "a waiting take is retried",
       "a served take is retried", "a take is retried too late"});
}

TEST(Simulation, DenseAccumulatorsFollowTheirRulesInRandomHistories) {
  PlayAccumulatorHistories<DenseKind>();
}

TEST(Simulation, SparseAccumulatorsFollowTheirRulesInRandomHistories) {
  PlayAccumulatorHistories<SparseKind>();
}

}  // namespace
}  // namespace gradpool::simulation
