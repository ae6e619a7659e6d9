// When a model takes a step, and with which gradients.
#include <atomic>
#include <bit>
#include <random>
#include <thread>

#include "tests/client/helpers.h"

namespace gradpool::test {
namespace {

// Three workers of one ScalarModel.
struct Trio {
  explicit Trio(const Settings& settings)
      : a(Open(server, "a", ScalarModel(settings))),
        b(Open(server, "b", ScalarModel(settings))),
        c(Open(server, "c", ScalarModel(settings))) {}

  // Makes w = -2 at step 1.
  void TakeFirstStep() const {
    EXPECT_TRUE(Push(a, 1, 0) && Push(b, 2, 0) && Push(c, 3, 0));
    EXPECT_EQ(W(a), -2);
  }

  LocalServer server;
  Model a, b, c;
};

TEST(QuorumTest, LiveGoesOnWithoutAWorkerThatRanOutOfData) {
  const Trio job({.start_quorum = 3});
  job.TakeFirstStep();

  Must(job.c.Leave());
  Push(job.a, 4, 1);
  EXPECT_EQ(StepOf(job.a), 1);
  Push(job.b, 6, 1);

  EXPECT_EQ(W(job.a), -7);
}

TEST(QuorumTest, LeavingReleasesAStepThatWaited) {
  const Trio job({.start_quorum = 3, .lease = kNever});
  job.TakeFirstStep();
  Push(job.a, 4, 1);
  auto step = job.b.StepAsync(ScalarGradient(6), 1);
  AwaitWaiters(job.a, 1);

  Must(job.c.Leave());

  EXPECT_EQ(W(Must(step.get())), -7);
}

TEST(QuorumTest, AFixedQuorumThatIsShortSuggestsLive) {
  const Trio job({.quorum = 3});
  job.TakeFirstStep();

  Must(job.c.Leave());
  Push(job.a, 4, 1);
  Push(job.b, 6, 1);

  EXPECT_TRUE(Fails(job.a.Pull({.min_step = 2, .call = kBriefly}), kDeadlineExceeded,
                    {"2 of 3", "\"live\"", "\"c\""}));
}

TEST(QuorumTest, NeedsNoChief) {
  for (const float first : {1, 3}) {
    const LocalServer server;
    const ModelSpec spec = ScalarModel({.quorum = 2});
    auto early = Open(server, "", spec).StepAsync(ScalarGradient(first), 0);
    const StepResult late = Must(Open(server, "", spec).Step(ScalarGradient(4 - first), 0));

    EXPECT_EQ(late.step, 1);
    EXPECT_EQ(W(late), -2);
    EXPECT_EQ(W(Must(early.get())), -2);
  }
}

TEST(QuorumTest, ModelsStepAtTheirOwnRates) {
  const Trio job({.quorum = 2});
  const Client client = job.server.Connect("d");
  const Model slow = Must(client.JoinModel("m"));
  const Model fast = Must(client.OpenModel("fast", ScalarModel()));
  auto waiting = slow.StepAsync(ScalarGradient(1), 0);
  AwaitWaiters(slow, 1);

  for (int step = 0; step < 10; ++step) Must(fast.Step(ScalarGradient(1), step));
  Push(job.a, 3, 0);

  EXPECT_EQ(W(fast), -10);
  EXPECT_EQ(W(Must(waiting.get())), -2);
}

TEST(QuorumTest, CountsWorkersAndNotPushes) {
  const Trio job({.quorum = 2});
  Push(job.a, 1, 0);

  EXPECT_TRUE(Fails(job.a.Push(ScalarGradient(5), 0), kFailedPrecondition,
                    {"\"a\"", "already", "repeat_pushes"}));
  EXPECT_EQ(StepOf(job.a), 0);
  Push(job.b, 3, 0);
  EXPECT_EQ(W(job.a), -2);
}

TEST(QuorumTest, ADeadlineSettlesForMinQuorum) {
  const Trio job({.quorum = 3, .min_quorum = 2, .deadline = absl::Milliseconds(10)});
  Push(job.a, 1, 0);
  EXPECT_TRUE(Fails(job.a.Pull({.min_step = 1, .call = kBriefly}), kDeadlineExceeded));

  const StepResult result = Must(job.b.Step(ScalarGradient(3), 0));

  EXPECT_EQ(result.count, 2);
  EXPECT_EQ(W(result), -2);
}

TEST(QuorumTest, GraceLetsALateHolderIn) {
  const Trio job({.backups = 1, .start_quorum = 3, .grace = kNever, .lease = kNever});
  job.TakeFirstStep();
  Push(job.a, 1, 1);
  Push(job.b, 1, 1);
  EXPECT_THAT(Must(job.a.Info()).waiting_for, HasSubstr("grace"));

  EXPECT_TRUE(Push(job.c, 4, 1));

  EXPECT_EQ(W(job.a), -4);
}

TEST(QuorumTest, AHolderThatStaysIdleStopsCounting) {
  const Trio job({.start_quorum = 3, .lease = kNever});
  job.TakeFirstStep();
  Push(job.a, 1, 1);
  Push(job.b, 1, 1);

  Must(job.a.Reconfigure([](Settings& s) { s.max_idle = absl::Milliseconds(20); }));

  EXPECT_EQ(Must(job.a.Pull({.min_step = 2})).count, 2);
  EXPECT_FALSE(WorkerOf(job.a, "c").holds_lease);
  EXPECT_FALSE(Push(job.c, 1, 1));
  EXPECT_TRUE(WorkerOf(job.a, "c").holds_lease);
}

TEST(QuorumTest, TheClientKeepsUpALeaseWhileItsWorkerComputes) {
  constexpr absl::Duration kLease = absl::Seconds(2);
  const Trio job({.start_quorum = 3, .lease = kLease});
  job.TakeFirstStep();
  Push(job.a, 1, 1);

  EXPECT_TRUE(Fails(job.a.Pull({.min_step = 2, .call = {.timeout = 1.25 * kLease}}),
                    kDeadlineExceeded, {"1 of 3"}));
}

TEST(QuorumTest, ReconfigureTakesEffectOnTheStepThatWaits) {
  const Trio job({.quorum = 3, .max_staleness = 4});
  Push(job.a, 1, 0);
  Push(job.b, 3, 0);
  EXPECT_TRUE(Fails(job.c.Reconfigure([](Settings& s) { s.min_quorum = 4; }), kInvalidArgument,
                    {"min_quorum is 4"}));

  Must(job.c.Reconfigure([](Settings& s) { s.quorum = 2; }));

  EXPECT_EQ(W(job.a), -2);
  EXPECT_EQ(Must(job.a.Info()).spec.settings, (Settings{.quorum = 2, .max_staleness = 4}));
}

TEST(QuorumTest, ASkipCountsAndAddsNothing) {
  const Trio job({.quorum = 2});
  EXPECT_TRUE(Must(job.a.Skip(0)).accepted);
  const StepResult result = Must(job.b.Step(ScalarGradient(3), 0));
  EXPECT_EQ(result.count, 2);
  EXPECT_EQ(W(result), -3);

  Must(job.a.Skip(1));
  EXPECT_EQ(Must(job.b.Skip(1)).step, 2);
  EXPECT_EQ(W(job.a), -3);
}

// Worker i pushes 2^i, so the step's sum spells out whose pushes are in it.
TEST(QuorumTest, UnderRacesAStepHoldsExactlyThePushesReportedAccepted) {
  constexpr int kWorkers = 6;
  constexpr int kSteps = 200;
  const LocalServer server;
  ModelSpec spec = VectorModel(kSteps, {.quorum = 3});
  spec.reduction = Reduction::kSum;
  std::vector<std::atomic<unsigned>> reported(kSteps);

  InParallel(kWorkers, [&](int worker) {
    const Model model = Open(server, "", spec);
    for (int64_t step = 0; step < kSteps;) {
      const IndexedSlices bit = {Ids({step}), Floats({-static_cast<float>(1 << worker)})};
      const StepResult result = Must(model.Step({{"w", bit}}, step));
      if (result.accepted) reported[step] |= 1 << worker;
      step = result.step;
    }
  });

  const auto sums = Must(Open(server, "", spec).Pull()).variables.at("w").ToDoubles();
  for (int step = 0; step < kSteps; ++step) {
    EXPECT_EQ(sums[step], reported[step].load()) << "step " << step;
    EXPECT_EQ(std::popcount(reported[step].load()), 3) << "step " << step;
  }
}

// Each worker pushes to its own row the moment it is released, or after a short random delay.
void RaceTheEndOfEachStep(int steps) {
  constexpr int kWorkers = 8;
  const LocalServer server;
  ModelSpec spec = TableModel(1, {.quorum = kWorkers});
  spec.reduction = Reduction::kSum;

  InParallel(kWorkers, [&](int worker) {
    const Model model = Open(server, "", spec);
    std::mt19937 random(worker);
    for (int step = 0; step < steps; ++step) {
      ASSERT_TRUE(Must(model.Step({{"t", Rows({worker}, {1})}}, step)).accepted);
      if (random() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 200));
    }
  });

  EXPECT_THAT(RowsOf(Open(server, "", spec), {0, 1, 2, 3, 4, 5, 6, 7}), testing::Each(-steps));
}

TEST(QuorumTest, TheEndOfAStepNeverErasesTheNextOnesGradient) { RaceTheEndOfEachStep(500); }
TEST(FullQuorumTest, TheEndOfAStepNeverErasesTheNextOnesGradient) { RaceTheEndOfEachStep(10'000); }

TEST(FreshTest, AWorkerIsToldThatItsGradientWasDropped) {
  const Trio job({.quorum = 2});
  Push(job.a, 1, 0);
  Push(job.b, 3, 0);

  const Verdict verdict = Must(job.c.Push(ScalarGradient(10), 0));

  EXPECT_FALSE(verdict.accepted);
  EXPECT_EQ(verdict.reason, "stale");
  EXPECT_EQ(verdict.step, 1);
  EXPECT_EQ(W(job.c), -2);
  EXPECT_EQ(Must(job.c.Info()).stale, 1);
  EXPECT_TRUE(Push(job.c, 10, verdict.step));
}

TEST(FreshTest, AStaleStepReturnsTheCurrentWeightsAndWaitsForNothing) {
  const Trio job({.quorum = 3});
  job.TakeFirstStep();

  const StepResult result = Must(job.a.Step(ScalarGradient(10), 0));

  EXPECT_FALSE(result.accepted);
  EXPECT_EQ(result.reason, "stale");
  EXPECT_EQ(result.step, 1);
  EXPECT_EQ(W(result), -2);
}

TEST(FreshTest, MaxStalenessIsTheOldestAgeAdmitted) {
  const Trio job({.quorum = 1, .max_staleness = 2});
  for (int step = 0; step < 3; ++step) Push(job.a, 1, step);

  EXPECT_FALSE(Push(job.b, 10, 0));
  EXPECT_TRUE(Push(job.b, 10, 1));
  EXPECT_EQ(W(job.a), -13);
}

TEST(FreshTest, AStepThatTheModelHasNotReachedIsRefused) {
  const Trio job({});
  EXPECT_TRUE(Fails(job.a.Push(ScalarGradient(1), 1), kInvalidArgument, {"local_step is 1"}));
  EXPECT_EQ(StepOf(job.a), 0);
}

TEST(FreshTest, AfterALoadEveryPushIsStaleUntilItsHandlePulls) {
  const Trio job({.quorum = 1});
  const ModelState start = Must(job.a.StateDict());
  Push(job.a, 1, 0);
  Must(job.b.LoadStateDict(start));

  EXPECT_FALSE(Push(job.a, 1, 1));
  EXPECT_FALSE(Push(job.a, 1, 0));
  EXPECT_EQ(W(job.a), 0);
  EXPECT_TRUE(Push(job.a, 1, 0));
}

TEST(FreshTest, ALoadEndsAWaitingStepWithTheNewWeights) {
  const Trio job({.quorum = 2});
  auto step = job.a.StepAsync(ScalarGradient(1), 0);
  AwaitWaiters(job.b, 1);

  Must(job.b.LoadStateDict({.step = 7, .variables = {{"w", Tensor::Scalar(5.F)}}}));

  const StepResult result = Must(step.get());
  EXPECT_FALSE(result.accepted);
  EXPECT_EQ(result.step, 7);
  EXPECT_EQ(W(result), 5);
  EXPECT_EQ(Must(job.b.Info()).num_accumulated, 0);
  EXPECT_TRUE(Push(job.a, 1, 7));
}

TEST(FreshTest, AModelOfTheSameNameTakesNothingFromTheOldOnesWorkers) {
  const Trio job({.quorum = 1});
  Must(job.server.Connect().Delete("m"));
  const Model again = Open(job.server, "d", ScalarModel({.quorum = 1}));

  EXPECT_TRUE(Fails(job.a.Step(ScalarGradient(1), 0), kNotFound, {"created anew"}));
  EXPECT_TRUE(Fails(job.a.Pull(), kNotFound, {"created anew"}));
  EXPECT_EQ(W(again), 0);
  EXPECT_TRUE(Push(again, 1, 0));
}

TEST(FreshTest, AHandleWithNothingToPullAdoptsTheIncarnationFromAStaleReply) {
  const LocalServer server;
  const Model model = Open(server, "a", TableModel(1));
  Must(model.LoadStateDict({.step = 3}));

  EXPECT_FALSE(Must(model.Push({{"t", Rows({0}, {1})}}, 3)).accepted);
  EXPECT_TRUE(Must(model.Push({{"t", Rows({0}, {2})}}, 3)).accepted);
  EXPECT_THAT(RowsOf(model, {0}), ElementsAre(-2));
}

}  // namespace
}  // namespace gradpool::test
