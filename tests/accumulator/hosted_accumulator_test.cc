// Admission, the queue of takes, and retries. The arithmetic is in sums_test.cc.
#include "accumulator/hosted_accumulator.h"

#include "tests/support/fake_runtime.h"
#include "tests/support/matchers.h"
#include "tests/support/pending.h"

namespace gradpool::test {
namespace {

using enum absl::StatusCode;
using Numbers = std::vector<double>;

constexpr uint64_t kIncarnation = 7;

class AccumulatorTest : public testing::Test, protected FakeRuntime {
 protected:
  ~AccumulatorTest() override { accumulator_->Close(absl::CancelledError()); }

  absl::StatusOr<Admission> Apply(int64_t local_step, float value, const CallId& call = {}) {
    return accumulator_->Apply(call, {kIncarnation, local_step}, Floats({value}));
  }

  Pending<Tensor> Take(int64_t required, const CallId& call = {}) {
    Pending<Tensor> take;
    take.id = accumulator_->Take(call, required, take.Callback());
    return take;
  }

  int64_t count() const { return accumulator_->Info().num_accumulated; }

  const std::shared_ptr<HostedDense> accumulator_ =
      HostedDense::Create({.reduction = Reduction::kSum}, kIncarnation, runtime());
};

using FreshAccumulator = AccumulatorTest;
using WholeAccumulator = AccumulatorTest;
using OnceAccumulator = AccumulatorTest;
using ExplainedAccumulator = AccumulatorTest;
using BoundedAccumulator = AccumulatorTest;

TEST_F(FreshAccumulator, CountsOnlyGradientsThatAreNotBehind) {
  const struct {
    int64_t global_step, local_step;
    bool accepted;
  } cases[] = {{7, 6, false},
               {7, 7, true},
               {7, 8, true},
               {-3, -3, true},
               {-3, -4, false},
               {INT64_MAX, INT64_MIN, false},
               {INT64_MIN, INT64_MAX, true}};
  for (const auto& c : cases) {
    Must(accumulator_->SetGlobalStep({}, c.global_step));
    EXPECT_EQ(Must(Apply(c.local_step, 1)).accepted, c.accepted) << c.local_step;
  }
  EXPECT_EQ(count(), 4);
  EXPECT_EQ(accumulator_->Info().stale, 3);
}

TEST_F(FreshAccumulator, AGradientOfAnotherIncarnationIsStaleAndToldTheNewOne) {
  const Admission admission = Must(accumulator_->Apply({}, {kIncarnation + 1, 0}, Floats({1})));
  EXPECT_FALSE(admission.accepted);
  EXPECT_EQ(admission.incarnation, kIncarnation);
}

TEST_F(FreshAccumulator, AHeaderSparesAStalePayloadAndAFreshOneCountsNothing) {
  const Tensor outline = Tensor::Outline(DType::kFloat32, {1});
  EXPECT_FALSE(Must(accumulator_->Preview({}, {kIncarnation, -1}, outline)).value().accepted);
  EXPECT_EQ(Must(accumulator_->Preview({}, {kIncarnation, 0}, outline)), std::nullopt);
  EXPECT_EQ(count(), 0);
}

TEST_F(WholeAccumulator, ARefusedGradientChangesNothing) {
  Must(Apply(0, 1));
  EXPECT_TRUE(Fails(accumulator_->Apply({}, {}, Floats({2, 3})), kInvalidArgument, {"[2]", "[1]"}));
  EXPECT_EQ(count(), 1);
  EXPECT_EQ(Take(1).value().ToDoubles(), Numbers{1});
}

TEST_F(OnceAccumulator, ARetryOfAnAcceptedGradientIsNeitherAddedNorStale) {
  const auto take = Take(1);
  Must(Apply(0, 5, {1, 1, 0}));
  EXPECT_EQ(take.value().ToDoubles(), Numbers{5});
  EXPECT_TRUE(Must(Apply(0, 5, {1, 1, 1})).accepted);
  EXPECT_EQ(count(), 0);
}

TEST_F(OnceAccumulator, AStragglingCopyOfAnEarlierCallIsTurnedAway) {
  Must(Apply(0, 1, {1, 1}));
  Must(Apply(0, 2, {1, 2}));
  EXPECT_TRUE(Fails(Apply(0, 1, {1, 1}), kAborted));
  EXPECT_EQ(count(), 2);
}

TEST_F(OnceAccumulator, ARetryThatMayHaveBeenForgottenFailsOpenly) {
  Must(Apply(0, 1, {1, 1}));
  clock.Advance(2 * kReplyRetention);
  EXPECT_TRUE(Fails(Apply(0, 1, {1, 1, 1, 2 * kReplyRetention}), kDataLoss, {"out of touch"}));
  EXPECT_EQ(count(), 1);
}

TEST_F(OnceAccumulator, ACancelledTakeConsumesNothingAndMakesWay) {
  const auto large = Take(3);
  const auto small = Take(1);
  Must(Apply(0, 4));
  EXPECT_TRUE(small.is_waiting());
  EXPECT_TRUE(accumulator_->Cancel(large.id));
  EXPECT_EQ(small.value().ToDoubles(), Numbers{4});
  EXPECT_FALSE(accumulator_->Cancel(small.id));
  EXPECT_TRUE(large.is_waiting());
}

TEST_F(OnceAccumulator, ARetriedTakeKeepsItsPlaceInTheQueue) {
  const auto original = Take(1, {1, 1, 0});
  const auto other = Take(1);
  const auto retry = Take(1, {1, 1, 1});
  EXPECT_TRUE(Fails(original.result(), kAborted));
  EXPECT_FALSE(accumulator_->Cancel(original.id));
  Must(Apply(0, 4));
  EXPECT_EQ(retry.value().ToDoubles(), Numbers{4});
  EXPECT_TRUE(other.is_waiting());
}

TEST_F(OnceAccumulator, AServedTakeIsKeptUntilItIsAcknowledgedOrExpires) {
  const std::function<void(const CallId&)> endings[] = {
      [&](const CallId& call) { accumulator_->Acknowledge(call); },
      [&](const CallId&) { clock.Advance(absl::Seconds(1)); }};
  uint64_t lane = 0;
  for (const auto& end : endings) {
    Must(Apply(9, 4));
    Take(1, {++lane, 1, 0});
    clock.Advance(kTakeRetention - absl::Seconds(1));
    EXPECT_EQ(Take(1, {lane, 1, 1}).value().ToDoubles(), Numbers{4});
    EXPECT_EQ(budget->usage().in_flight, sizeof(float));
    end({lane, 1, 1});
    EXPECT_TRUE(Fails(Take(1, {lane, 1, 2}).result(), kDataLoss, {"was served"}));
    EXPECT_EQ(budget->usage().in_flight, 0);
  }
}

TEST_F(ExplainedAccumulator, ATakeSaysWhatItLacksAndWhoIsAhead) {
  Must(accumulator_->SetGlobalStep({}, 41));
  Must(Apply(41, 1));
  const auto first = Take(4);
  const auto second = Take(1);
  EXPECT_EQ(accumulator_->Explain(first.id), "step 41 has 1 of 4 gradients");
  EXPECT_THAT(accumulator_->Explain(second.id), testing::HasSubstr("the first for 4"));
}

TEST_F(ExplainedAccumulator, ClosingTellsWaitersAndLaterCallersWhy) {
  const auto take = Take(1);
  accumulator_->Close(absl::NotFoundError("deleted"));
  EXPECT_TRUE(Fails(take.result(), kNotFound, {"deleted"}));
  EXPECT_TRUE(Fails(Take(1).result(), kNotFound, {"deleted"}));
  EXPECT_TRUE(Fails(Apply(0, 1), kNotFound, {"deleted"}));
}

TEST_F(BoundedAccumulator, ASumCountsAsOneGradientHoweverManyItHolds) {
  for (int i = 0; i < 50; ++i) Must(accumulator_->Apply({}, {}, Floats({1, 2}), budget->Hold(8)));
  EXPECT_EQ(budget->usage().in_flight, 0);
  EXPECT_EQ(budget->usage().stored, 8);
  EXPECT_EQ(Take(1).value().ToDoubles(), (Numbers{50, 100}));
  EXPECT_EQ(budget->usage().stored, 0);
}

TEST_F(BoundedAccumulator, TheReplyCacheRefusesTooManyLanesUntilSomeExpire) {
  ReplyCache<int> cache(clock.Now());
  for (uint64_t lane = 1; lane <= kMaxLanes; ++lane) cache.Remember({lane, 1}, 0, clock.Now());
  EXPECT_TRUE(cache.Find({1, 2}, clock.Now()).ok());
  EXPECT_TRUE(Fails(cache.Find({kMaxLanes + 1, 1}, clock.Now()), kResourceExhausted, {"lanes"}));
  EXPECT_TRUE(cache.Find({kMaxLanes + 1, 1}, clock.Now() + kReplyRetention).ok());
  EXPECT_EQ(cache.size(), 0);
}

}  // namespace
}  // namespace gradpool::test
