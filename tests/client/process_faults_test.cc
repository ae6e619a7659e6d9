// Workers and servers that are killed, frozen, cut off or forked.
#include "tests/client/daemon.h"
#include "tests/client/helpers.h"
#include "tests/support/proxy.h"

namespace gradpool::test {
namespace {

class WorkerProcessTest : public testing::Test {
 protected:
  Process Start(const std::string& name, std::vector<std::string> actions) {
    actions.insert(actions.begin(), {ProgramFolder() + "scripted_worker", server.address(), name});
    return Must(Process::Start(actions));
  }

  // Starts "b" and takes step 0 with it. Only its lease then holds up step 1.
  Process StartPartner(const Model& model) {
    Process partner = Start("b", {"step", "idle"});
    Must(model.Step(ScalarGradient(1), 0));
    EXPECT_EQ(partner.ReadLine(), "step");
    return partner;
  }

  static void ShortenTheLease(const Model& model) {
    Must(model.Reconfigure([](Settings& s) { s.lease = absl::Milliseconds(200); }));
  }

  const ModelSpec pair = ScalarModel({.start_quorum = 2, .lease = kNever, .max_idle = kNever});
  LocalServer server;
};

TEST_F(WorkerProcessTest, AKilledWorkerIsNoticedAtOnce) {
  const Model a = Open(server, "a", pair);
  const Process b = StartPartner(a);
  auto step = a.StepAsync(ScalarGradient(1), 1);
  AwaitWaiters(a, 1);

  b.Signal(SIGKILL);

  EXPECT_EQ(Must(step.get()).count, 1);
  EXPECT_FALSE(WorkerOf(a, "b").holds_lease);
}

TEST_F(WorkerProcessTest, AKilledWorkerLosesItsLeaseThoughItsChildLivesOn) {
  const Model a = Open(server, "a", pair);
  Process b = Start("b", {"step", "fork-survivor", "idle"});
  Must(a.Step(ScalarGradient(1), 0));
  EXPECT_THAT((std::vector{b.ReadLine(), b.ReadLine(), b.ReadLine()}),
              testing::UnorderedElementsAre("step", "fork-survivor", "survivor"));
  EXPECT_TRUE(WorkerOf(a, "b").holds_lease);

  b.Signal(SIGKILL);

  // With more patience than this, the server's unanswered pings would end the lease too.
  EXPECT_EQ(Must(a.Step(ScalarGradient(1), 1, {.call = {.timeout = absl::Seconds(15)}})).count, 1);
  EXPECT_FALSE(WorkerOf(a, "b").holds_lease);
}

TEST_F(WorkerProcessTest, AWorkerComesBackUnderItsOldName) {
  const Model a = Open(server, "a", pair);
  StartPartner(a).Signal(SIGKILL);
  Must(a.Step(ScalarGradient(1), 1));

  Process again = Start("b", {"step", "idle"});
  WaitUntil("it has pushed", [&] { return WorkerOf(a, "b").pushed; });

  EXPECT_EQ(Must(a.Step(ScalarGradient(1), 2)).count, 2);
  EXPECT_TRUE(WorkerOf(a, "b").holds_lease);
}

TEST_F(WorkerProcessTest, AFrozenWorkerLosesItsLease) {
  const Model a = Open(server, "a", pair);
  const Process b = StartPartner(a);
  Freeze(b);
  auto step = a.StepAsync(ScalarGradient(1), 1);
  AwaitWaiters(a, 1);

  ShortenTheLease(a);

  EXPECT_EQ(Must(step.get()).count, 1);
  EXPECT_FALSE(WorkerOf(a, "b").holds_lease);
}

TEST_F(WorkerProcessTest, AWorkerThatIsCutOffLosesItsLeaseAndCanReturn) {
  Proxy proxy(server.address());
  const Model a = Open(server, "a", pair);
  const Model b = Open(proxy, "b", pair);
  Push(a, 1, 0);
  Push(b, 1, 0);
  proxy.Freeze();
  auto step = a.StepAsync(ScalarGradient(1), 1);
  AwaitWaiters(a, 1);

  ShortenTheLease(a);
  EXPECT_EQ(Must(step.get()).count, 1);

  Must(a.Reconfigure([](Settings& s) { s.lease = kNever; }));
  proxy.Heal();
  EXPECT_FALSE(Push(b, 1, 1));
  EXPECT_TRUE(WorkerOf(a, "b").holds_lease);
}

TEST_F(WorkerProcessTest, AFixedQuorumOutlivesWorkersThatDie) {
  constexpr int kSteps = 100;
  const Model a = Open(server, "a", ScalarModel({.quorum = 2, .lease = kNever}));
  Process c = Start("c", {"pull", "idle"});
  ASSERT_EQ(c.ReadLine(), "pull");
  c.Signal(SIGKILL);
  std::vector<std::string> actions(kSteps, "step");
  actions.emplace_back("idle");
  const Process b = Start("b", actions);
  for (int step = 0; step < kSteps; ++step) Must(a.Step(ScalarGradient(1), step));

  b.Signal(SIGKILL);
  WaitUntil("b is gone", [&] { return !WorkerOf(a, "b").holds_lease; });
  Push(a, 1, kSteps);
  EXPECT_TRUE(Fails(a.Pull({.min_step = kSteps + 1, .call = kBriefly}), kDeadlineExceeded,
                    {"1 of 2", "\"b\" is gone"}));

  EXPECT_EQ(Start("d", {"step"}).Wait(), 0);
  EXPECT_EQ(W(a), -(kSteps + 1));
}

TEST_F(WorkerProcessTest, ThePartOfAKilledWorkerIsGivenOutAgain) {
  const Model a = Open(server, "a", pair);
  Process b = Start("b", {"claim-part", "idle"});
  ASSERT_EQ(b.ReadLine(), "claim-part");
  EXPECT_EQ(Must(a.ClaimPart("files", 2)).part, 1);
  PartClaim claim = Must(a.ClaimPart("files", 2, /*finished=*/{1}));
  EXPECT_EQ(claim.part, std::nullopt);

  b.Signal(SIGKILL);

  WaitUntil("there is a part", [&] { return (claim = Must(a.ClaimPart("files", 2))).part; });
  EXPECT_EQ(claim.part, 0);
}

TEST_F(WorkerProcessTest, AForkedChildIsRefusedAndLeavesItsParentAlone) {
  constexpr int kSteps = 20;
  const Model a = Open(server, "a", pair);
  std::vector<std::string> actions = {"step", "fork"};
  actions.resize(2 + kSteps, "step");
  Process b = Start("b", actions);
  Must(a.Step(ScalarGradient(1), 0));
  ASSERT_EQ(b.ReadLine(), "step");

  int refusals = 0;
  for (std::string line; (line = b.ReadLine().value()) != "fork"; ++refusals) {
    EXPECT_THAT(line, testing::AllOf(HasSubstr("FAILED_PRECONDITION"), HasSubstr("forked")));
  }
  EXPECT_GT(refusals, 0);

  // Had a child ended its parent's lease, these would not wait for it.
  EXPECT_TRUE(WorkerOf(a, "b").holds_lease);
  for (int step = 1; step <= kSteps; ++step) {
    EXPECT_EQ(Must(a.Step(ScalarGradient(1), step)).count, 2);
  }
  EXPECT_EQ(b.Wait(), 0);
}

TEST(FrozenServerTest, EveryCallEndsByItsTimeoutAndNamesTheServer) {
  const Daemon daemon;
  const Client client = ConnectAs(daemon.address());
  const Model model = Must(client.OpenModel("m", VectorModel(kChunkedSize)));
  const Accumulator sum = Must(client.OpenAccumulator("g"));
  daemon.Freeze();

  const std::vector<std::function<absl::Status()>> calls = {
      [&] { return Connect(daemon.address(), {}, kBriefly).status(); },
      [&] { return model.Skip(0, kBriefly).status(); },
      [&] { return model.Push({{"w", Filled(kChunkedSize, 1)}}, 0, {.call = kBriefly}).status(); },
      [&] { return model.Pull({.call = kBriefly}).status(); },
      [&] { return sum.Take(1, kBriefly).status(); },
  };
  InParallel(std::ssize(calls), [&](int i) {
    EXPECT_TRUE(Fails(calls[i](), kDeadlineExceeded, {daemon.address()})) << "call " << i;
  });
}

// The server finds the request when it wakes, and cannot know that its caller has given up.
TEST(FrozenServerTest, ATakeThatTimedOutLeavesItsGradientsForTheNext) {
  const Daemon daemon;
  const Accumulator sum = Must(ConnectAs(daemon.address()).OpenAccumulator("g"));
  Must(sum.Apply(Floats({3}), 0));
  daemon.Freeze();
  EXPECT_TRUE(Fails(sum.Take(1, kBriefly), kDeadlineExceeded));

  daemon.Thaw();

  Must(sum.Info());
  EXPECT_EQ(Must(sum.Take(1, {.timeout = absl::Seconds(10)})).item(), 3);
  EXPECT_EQ(Must(sum.Info()).global_step, 1);
}

TEST(FrozenServerTest, ACallOutlastsAPause) {
  const Daemon daemon;
  const Model model = Open(daemon, "a", ScalarModel());
  daemon.Freeze();
  auto step = model.StepAsync(ScalarGradient(1), 0);
  EXPECT_TRUE(Fails(model.Info(kBriefly), kDeadlineExceeded));

  daemon.Thaw();

  EXPECT_EQ(W(Must(step.get())), -1);
}

}  // namespace
}  // namespace gradpool::test
