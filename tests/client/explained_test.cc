// Explained: nothing hangs, or goes wrong, in silence.
#include "tests/client/helpers.h"
#include "tests/support/proxy.h"

namespace gradpool::test {
namespace {

using testing::AllOf;

TEST(ExplainedTest, AStepThatTimesOutNamesWhoIsMissingAndItsPushStillCounts) {
  const LocalServer server;
  const ModelSpec spec = ScalarModel({.start_quorum = 2, .lease = kNever});
  const Model a = Open(server, "a", spec);
  const Model b = Open(server, "b", spec);
  Push(a, 1, 0);
  Push(b, 1, 0);

  EXPECT_TRUE(Fails(a.Step(ScalarGradient(1), 1, {.call = kBriefly}), kDeadlineExceeded,
                    {"model \"m\"", "step 1 has 1 of 2 gradients", "\"b\"", "last heard"}));

  EXPECT_EQ(W(Must(b.Step(ScalarGradient(3), 1))), -3);
}

TEST(ExplainedTest, AJobThatHasNotStartedNamesStartQuorum) {
  const LocalServer server;
  const Model model = Open(server, "a", ScalarModel({.start_quorum = 4}));
  Push(model, 1, 0);

  EXPECT_TRUE(Fails(model.Pull({.min_step = 3, .call = kBriefly}), kDeadlineExceeded,
                    {"step 3 is wanted", "1 of 4", "start_quorum"}));
  EXPECT_THAT(Must(model.Info()).waiting_for, HasSubstr("step 0 has 1 of 4 gradients"));
}

TEST(ExplainedTest, ATakeThatTimesOutGivesTheCountsAndTheQueue) {
  const LocalServer server;
  const Accumulator sum = Must(server.Connect().OpenAccumulator("g"));
  Must(sum.Apply(Floats({1}), 0));
  EXPECT_TRUE(Fails(sum.Take(3, kBriefly), kDeadlineExceeded, {"accumulator \"g\"", "1 of 3"}));

  auto first = sum.TakeAsync(2);
  AwaitWaiters(sum, 1);
  EXPECT_TRUE(Fails(sum.Take(1, kBriefly), kDeadlineExceeded, {"earlier take", "first for 2"}));
  Must(sum.Apply(Floats({1}), 0));
  EXPECT_EQ(Must(first.get()).item(), 1);
}

TEST(ExplainedTest, AModelWithNoOptimizerSaysThatItWaitsForItsCaller) {
  const LocalServer server;
  const Model model = Open(server, "a", {.variables = ScalarModel().variables});

  EXPECT_TRUE(Fails(model.Take(kBriefly), kDeadlineExceeded, {"0 of 1"}));
  EXPECT_TRUE(Fails(model.Step(ScalarGradient(1), 0, {.call = kBriefly}), kDeadlineExceeded,
                    {"no optimizer", "take and assign"}));
}

TEST(ExplainedTest, ACallWithNoTimeoutHasTheClients) {
  const LocalServer server;
  const Client hasty = Must(Connect(server.address(), {.timeout = *kBriefly.timeout}, {kPatience}));
  const Accumulator sum = Must(hasty.OpenAccumulator("g", {}, {.call = {kPatience}}));

  EXPECT_TRUE(Fails(sum.Take(1), kDeadlineExceeded, {"0 of 1"}));
}

TEST(ExplainedTest, ALongWaitIsReportedAgainAndAgain) {
  const LocalServer server({.notice_every = absl::Milliseconds(10)});
  WarningLog log;
  const ModelSpec spec = ScalarModel({.quorum = 2});
  auto step =
      Must(log.Connect(server.address()).OpenModel("m", spec)).StepAsync(ScalarGradient(1), 0);

  WaitUntil("there are three notices", [&] { return log.warnings().size() >= 3; });

  Push(Open(server, "b", spec), 3, 0);
  EXPECT_EQ(W(Must(step.get())), -2);
  EXPECT_THAT(log.warnings()[0],
              AllOf(HasSubstr("model \"m\""), HasSubstr("still waiting"), HasSubstr("1 of 2")));
}

TEST(ExplainedTest, ARunOfStalePushesIsReportedToTheWorkerAndInTheStatus) {
  const LocalServer server;
  WarningLog log;
  const Model model = Must(log.Connect(server.address(), "slow").OpenModel("m", ScalarModel()));
  Push(model, 1, 0);
  for (int i = 1; i < kStaleStreakWarning; ++i) Push(model, 1, 0);
  EXPECT_THAT(log.warnings(), testing::IsEmpty());
  EXPECT_THAT(Must(model.Info()).warnings, testing::IsEmpty());

  Push(model, 1, 0);

  const auto warning = ElementsAre(AllOf(HasSubstr("20 pushes"), HasSubstr("\"slow\"")));
  EXPECT_THAT(log.warnings(), warning);
  EXPECT_THAT(Must(model.Info()).warnings, warning);
  Push(model, 1, 1);
  EXPECT_THAT(Must(model.Info()).warnings, testing::IsEmpty());
}

TEST(ExplainedTest, AServerThatHasGoneIsNamed) {
  LocalServer server;
  const Model model = Open(server, "a", ScalarModel());
  server.Close();

  EXPECT_TRUE(Fails(model.Pull({.call = kBriefly}), kUnavailable, {server.address()}));
  EXPECT_TRUE(Fails(Connect(server.address(), {}, kBriefly), kUnavailable, {server.address()}));
}

TEST(ExplainedTest, AWaitForMemoryNamesTheLimit) {
  constexpr int64_t kSize = 2 * kMiB;
  const LocalServer server({.max_memory = 4 * kSize * 7 / 2, .stall_timeout = kNever});
  Proxy proxy(server.address());
  const Model model = Open(server, "a", VectorModel(kSize));
  const Model frozen = Must(ConnectThrough(proxy).JoinModel("m"));
  const NamedGradients ones = {{"w", Filled(kSize, 1)}};
  proxy.StrikeAfter(kMiB, Proxy::Direction::kToServer, Proxy::Fault::kFreeze);
  auto step = frozen.StepAsync(ones, 0);
  WaitUntil("it is frozen", [&] { return proxy.has_struck(); });

  EXPECT_TRUE(Fails(model.Push(ones, 0, {.call = kBriefly}), kDeadlineExceeded,
                    {"needs 8 MiB", "--max-memory", "in flight"}));
  // A copy of the state waits its turn in the same way.
  EXPECT_TRUE(Fails(model.StateDict(kBriefly), kDeadlineExceeded, {"needs 8 MiB", "in flight"}));
  auto state = std::async(std::launch::async, [&] { return model.StateDict(); });
  proxy.Heal();
  EXPECT_EQ(Must(state.get()).variables.at("w").size(), kSize);
  EXPECT_TRUE(Must(step.get()).accepted);
}

}  // namespace
}  // namespace gradpool::test
