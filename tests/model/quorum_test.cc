// Who counts towards a step, and when it ends.
#include "tests/model/model_fixture.h"

namespace gradpool::test {
namespace {

using enum absl::StatusCode;
using absl::Seconds;

using Quorum = ModelFixture;
using Leases = ModelFixture;
using CallerAsOptimizer = ModelFixture;
using Claiming = ModelFixture;

TEST_F(Quorum, AFixedOneFlushesWithExactlyTheAcceptedPushes) {
  Create({.quorum = 2});
  Join({"a", "b", "c"});
  EXPECT_EQ(Push("a", 2).step, 0);
  EXPECT_EQ(Push("b", 4).step, 1);
  EXPECT_FALSE(PushFor(0, "c", 100).accepted);
  EXPECT_EQ(w(), -3);
}

TEST_F(Quorum, ASecondPushByOneWorkerIsRefused) {
  Create({.quorum = 2});
  Push("a", 2);
  EXPECT_TRUE(Fails(Push(Request("a", 100)), kFailedPrecondition, {"\"a\"", "repeat_pushes"}));
  Push("b", 4);
  EXPECT_EQ(w(), -3);
}

TEST_F(Quorum, WithRepeatPushesItCountsPushesAndStepDoesNotWait) {
  Create({.quorum = 2, .repeat_pushes = true});
  EXPECT_EQ(Step(Request("a", 2)).value().reading.version->step, 0);
  EXPECT_EQ(W(Step(Request("a", 4)).value().reading), -3);
}

TEST_F(Quorum, ALiveOneWaitsForEveryHolderButTheBackups) {
  for (const int64_t backups : {0, 1, 2, 9}) {
    Create({.backups = backups, .grace = Seconds(0)});
    Join({"0", "1", "2", "3"});
    int64_t pushes = 0;
    while (step() == 0) Push(std::to_string(pushes++));
    EXPECT_EQ(pushes, std::max<int64_t>(4 - backups, 1));
  }
}

TEST_F(Quorum, ALiveOneWaitsForMinQuorumThoughNobodyElseIsThere) {
  Create({.min_quorum = 2});
  for (const int64_t round : {0, 1}) {
    EXPECT_EQ(Push("a").step, round);
    clock.Advance(absl::Hours(1));
    EXPECT_EQ(Push("b").step, round + 1);
    Must(model_->Leave({}, "b"));
  }
}

TEST_F(Quorum, OnlyTheFirstStepWaitsForStartQuorum) {
  Create({.start_quorum = 2});
  Load(40, 0);
  EXPECT_EQ(Push("a").step, 40);
  EXPECT_EQ(Push("b").step, 41);
  Must(model_->Leave({}, "b"));
  EXPECT_EQ(Push("a").step, 42);
}

TEST_F(Quorum, TheDeadlineRunsFromTheFirstGradientUnderEitherRule) {
  for (const std::optional<int64_t> quorum : {std::optional<int64_t>(3), {kLive}}) {
    Create({.quorum = quorum, .min_quorum = 2, .deadline = Seconds(3)});
    Join({"a", "b", "c"});
    clock.Advance(Seconds(4));
    Push("a");
    clock.Advance(Seconds(1));
    Push("b");
    EXPECT_TRUE(FlushesAfter(Seconds(2)));
  }
}

TEST_F(Quorum, PastTheDeadlineItStillNeedsMinQuorum) {
  Create({.quorum = 4, .min_quorum = 2, .deadline = Seconds(3)});
  Push("a");
  clock.Advance(Seconds(60));
  EXPECT_EQ(step(), 0);
  EXPECT_EQ(Push("b").step, 1);
}

TEST_F(Quorum, AGraceEndsOnTimeOrWithTheLastHolder) {
  Create({.backups = 1, .grace = Seconds(2)});
  Join({"a", "b"});
  Push("a");
  EXPECT_TRUE(FlushesAfter(Seconds(2)));
  Push("a");
  EXPECT_EQ(Push("b").step, 2);
}

TEST_F(Quorum, ASkipCountsWithNoWeightAndIfAllSkipOnlyTheStepMoves) {
  Create({.quorum = 2});
  const auto skip = [&](const std::string& worker) {
    PushRequest request = Request(worker);
    request.bundle = {.worker = worker, .weight = 0};
    Must(Push(std::move(request)));
  };
  skip("a");
  Push("b", 6);
  EXPECT_EQ(w(), -6);
  skip("a");
  skip("b");
  EXPECT_EQ(step(), 2);
  EXPECT_EQ(w(), -6);
}

TEST_F(Quorum, AStepUsesTheHyperparametersOfItsFirstAcceptedPush) {
  Create({.quorum = 2});
  const auto push = [&](const std::string& worker, int64_t local_step, double lr) {
    PushRequest request = Request(worker);
    request.stamp.local_step = local_step;
    request.riders.hyperparameters[""]["lr"] = lr;
    return Push(std::move(request));
  };
  EXPECT_FALSE(Must(push("stale", -1, 9)).accepted);
  EXPECT_TRUE(Fails(push("wrong", 0, -1), kInvalidArgument, {"lr"}));
  Must(push("a", 0, 0.5));
  Must(push("b", 0, 7));
  EXPECT_EQ(w(), -0.5);
}

TEST_F(Quorum, ReconfiguringTakesEffectInTheCurrentStepOrNotAtAll) {
  Create({.quorum = 3});
  Push("a");
  EXPECT_TRUE(
      Fails(model_->Reconfigure({}, {.quorum = 1, .min_quorum = 2}, {"quorum", "min_quorum"}),
            kInvalidArgument, {"min_quorum"}));
  EXPECT_EQ(model_->spec().settings, Settings{.quorum = 3});
  Must(model_->Reconfigure({}, {.quorum = 1}, {"quorum"}));
  EXPECT_EQ(step(), 1);
}

TEST_F(Leases, ComeWithAPushEvenAStaleOneButNotWithAReadOrARefusal) {
  Create({.quorum = 9});
  model_->Heartbeat("reader", 1);
  model_->Pull("reader", 0, [](const auto&) {});
  EXPECT_FALSE(Push(Request("refused", NAN)).ok());
  EXPECT_FALSE(PushFor(-1, "a").accepted);
  Push("b");
  EXPECT_EQ(holders(), "ab");
}

TEST_F(Leases, AFrozenWorkerIsWaitedForTenSecondsFromItsLastHeartbeat) {
  Create({});
  Join({"a", "frozen"});
  clock.Advance(Seconds(7));
  model_->Heartbeat("frozen", 1);
  Push("a");
  EXPECT_TRUE(FlushesAfter(Seconds(10)));
}

TEST_F(Leases, AWorkerThatLeavesOrDiesIsNoticedAtOnce) {
  Create({});
  Join({"a", "b", "c"});
  Push("a");
  Must(model_->Leave({}, "b"));
  EXPECT_EQ(step(), 0);
  model_->Disconnect("c", 1);
  EXPECT_EQ(step(), 1);
}

TEST_F(Leases, TheGradientOfOneWhoHasLeftCountsButStandsInForNobody) {
  Create({});
  Join({"a", "b"});
  Push("a", 2);
  Must(model_->Leave({}, "a"));
  EXPECT_EQ(step(), 0);
  Push("b", 4);
  EXPECT_EQ(w(), -3);
}

TEST_F(Leases, ADeadWorkersLastPushCountsButTakesNoLease) {
  Create({});
  Join({"a", "b"});
  model_->Disconnect("b", 1);
  EXPECT_TRUE(Push("b").accepted);
  EXPECT_EQ(holders(), "a");
}

TEST_F(Leases, ARestartedWorkerOutlivesItsOldConnection) {
  Create({});
  Join({"a"});
  model_->Heartbeat("a", 2);
  model_->Disconnect("a", 1);
  EXPECT_EQ(holders(), "a");
}

TEST_F(Leases, AnIdleHolderStopsCountingUntilItPushesAgain) {
  Create({.lease = absl::Hours(1), .max_idle = Seconds(30)});
  Join({"a", "b"});
  clock.Advance(Seconds(100));  // No step is kept waiting yet.
  Push("a");
  EXPECT_TRUE(FlushesAfter(Seconds(30)));
  model_->Heartbeat("b", 1);
  EXPECT_EQ(Push("a").step, 2);
  PushFor(0, "b");
  EXPECT_EQ(Push("a").step, 2);
}

TEST_F(Leases, WorkersThatAreLongGoneAreForgotten) {
  Create({});
  for (int i = 0; i < 1000; ++i) {
    Push(std::to_string(i));
    clock.Advance(Seconds(10));
  }
  EXPECT_EQ(step(), 1000);
  EXPECT_LT(model_->Info().workers.size(), 200);
}

TEST_F(CallerAsOptimizer, AStepEndsWithTheAssignOfItsGradient) {
  Create({.quorum = 2}, std::nullopt);
  Pending<StepGradient> taken;
  model_->TakeGradient(taken.Callback());
  const auto reply = Step(Request("a", 2));
  EXPECT_TRUE(
      Fails(model_->Assign({}, std::nullopt, Variables(9)), kFailedPrecondition, {"1 of 2"}));
  Push("b", 4);
  EXPECT_EQ(std::get<Tensor>(taken.value().gradients.at("w")).item(), 3);
  EXPECT_TRUE(reply.is_waiting());
  EXPECT_THAT(model_->Explain(), testing::HasSubstr("take and assign"));

  EXPECT_EQ(Must(model_->Assign({}, 0, Variables(5))), 1);
  EXPECT_EQ(W(reply.value().reading), 5);
  EXPECT_TRUE(Fails(model_->Assign({}, 0, Variables(9)), kFailedPrecondition, {"step 0"}));
}

TEST_F(CallerAsOptimizer, AssigningTheFirstWeightsDoesNotUseUpStartQuorum) {
  Create({.start_quorum = 2}, std::nullopt);
  Must(model_->Assign({}, std::nullopt, Variables(5)));
  EXPECT_EQ(Push("a").step, 1);
  EXPECT_EQ(Push("b").step, 2);
}

TEST_F(CallerAsOptimizer, WithRepeatPushesAStaleStepDoesNotWaitForTheAssign) {
  Create({.quorum = 1, .repeat_pushes = true}, std::nullopt);
  Push("a");
  EXPECT_FALSE(Step(Request("a")).value().verdict.accepted);
}

TEST_F(Claiming, AKeyGoesToOneCallerAndItsRetries) {
  Create({});
  EXPECT_TRUE(Must(model_->Claim({1, 1, 0}, "eval")));
  EXPECT_FALSE(Must(model_->Claim({2, 1, 0}, "eval")));
  EXPECT_TRUE(Must(model_->Claim({1, 1, 1}, "eval")));
}

TEST_F(Claiming, ThePartsOfADeadOrSilentWorkerGoToAnother) {
  Create({});
  Join({"a", "dead", "silent"});
  const auto claim = [&](const std::string& worker, std::vector<int64_t> finished = {}) {
    return Must(model_->ClaimPart({}, worker, {"files", 2, std::move(finished)}));
  };
  EXPECT_EQ(claim("dead").part, 0);
  EXPECT_EQ(claim("silent").part, 1);
  EXPECT_EQ(claim("a").part, std::nullopt);
  model_->Disconnect("dead", 1);
  EXPECT_EQ(claim("a").part, 0);
  clock.Advance(Seconds(10));
  EXPECT_EQ(claim("a", {0}).part, 1);
  EXPECT_EQ(claim("a", {1}).unfinished, 0);
}

}  // namespace
}  // namespace gradpool::test
