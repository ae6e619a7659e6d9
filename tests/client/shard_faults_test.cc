// Clusters of real daemons, of which one is paused, killed, stopped or set up wrongly.
#include <atomic>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "tests/cli/command.h"
#include "tests/client/daemon.h"
#include "tests/client/helpers.h"

namespace gradpool::test {
namespace {

constexpr int64_t kSplitSize = 9;
const CallOptions kOneSecond = {.timeout = absl::Seconds(1)};

NamedGradients Ones() { return {{"w", Filled(kSplitSize, 1)}}; }

testing::AssertionResult Names(const absl::Status& status, Cluster& cluster, int shard) {
  const auto code = absl::IsUnavailable(status) ? kUnavailable : kDeadlineExceeded;
  return Fails(status, code, {absl::StrFormat("shard %d at %s", shard, cluster.address(shard))});
}

// Steps until the model has reached `goal`, through whatever becomes of the server meanwhile.
void StepTo(const Model& model, int64_t goal) {
  for (Snapshot now = Must(model.Pull()); now.step < goal;) {
    now = Must(model.Step(Ones(), now.step));
    ASSERT_TRUE(IsAll(now.variables.at("w"), -static_cast<double>(now.step)));
  }
}

TEST(ShardFaultsTest, EveryCallThatAPausedShardHoldsUpTimesOutAndNamesIt) {
  for (const int paused : {1, 0}) {
    const Scratch folder;
    Cluster cluster(2, {"--data-dir", folder.path()});
    ModelSpec spec = VectorModel(kSplitSize);
    spec.optimizer.reset();
    const Model model = Open(cluster, "a", spec);
    Must(model.Push(Ones(), 0));

    cluster[paused].Freeze();
    const std::vector<std::function<absl::Status()>> calls = {
        [&] { return Connect(cluster.address(1 - paused), {}, kOneSecond).status(); },
        [&] { return model.Push(Ones(), 0, {.call = kOneSecond}).status(); },
        [&] { return model.Pull({.call = kOneSecond}).status(); },
        [&] { return model.Take(kOneSecond).status(); },
        [&] { return model.Checkpoint("", kOneSecond).status(); }};
    InParallel(static_cast<int>(calls.size()),
               [&](int i) { EXPECT_TRUE(Names(calls[i](), cluster, paused)) << "call " << i; });

    cluster[paused].Thaw();
    EXPECT_TRUE(IsAll(std::get<Tensor>(Must(model.Take()).gradients.at("w")), 1));
  }
}

TEST(DurableTest, AJobNamesAShardThatCrashedAndGoesOnWhenItReturns) {
  const Scratch folder;
  Cluster cluster(3, {"--data-dir", folder / "{shard}"});
  ModelSpec spec = VectorModel(kSplitSize, {.max_norm = 100});
  const Model model = Open(cluster, "a", spec);
  int64_t step = 0;
  for (const int shard : {2, 0, 1}) {
    StepTo(model, step + 3);
    const int64_t saved = Must(model.Checkpoint());
    StepTo(model, saved + 2);

    cluster.End(shard, SIGKILL);
    EXPECT_TRUE(Names(model.Pull({.call = kBriefly}).status(), cluster, shard));
    auto waiting = model.StepAsync(Ones(), saved + 2);
    cluster.Start(shard);

    const StepResult now = Must(waiting.get());
    EXPECT_FALSE(now.accepted);
    EXPECT_GE(now.step, saved);
    EXPECT_TRUE(IsAll(now.variables.at("w"), -static_cast<double>(now.step)));
    step = now.step;
  }
  StepTo(model, step + 3);
}

TEST(DurableTest, SigtermToAnyShardLosesNoStepOfTheCluster) {
  const Scratch folder;
  Cluster cluster(3, {"--data-dir", folder / "{shard}"});
  const Model model = Open(cluster, "a", VectorModel(kSplitSize));
  int64_t step = 0;
  for (const std::vector<int>& ended : std::vector<std::vector<int>>{{1}, {0}, {2, 1}, {0, 1, 2}}) {
    StepTo(model, step += 3);
    for (const int shard : ended) cluster[shard].process().Signal(SIGTERM);
    for (const int shard : ended) EXPECT_EQ(cluster[shard].process().Wait(), 0) << shard;
    auto waiting = model.PullAsync();
    for (const int shard : ended) cluster.Start(shard);

    const Snapshot now = Must(waiting.get());
    EXPECT_EQ(now.step, step);
    EXPECT_TRUE(IsAll(now.variables.at("w"), -static_cast<double>(step)));
  }
}

TEST(DurableTest, SigtermUnderLoadLeavesEveryVerdictTrue) {
  const Scratch folder;
  Cluster cluster(2, {"--data-dir", folder.path()});
  const Model model = Open(cluster, "a", VectorModel(kSplitSize));
  std::atomic<bool> is_over = false;
  auto accepted = std::async(std::launch::async, [&] {
    int64_t count = 0;
    for (StepResult now; !is_over; count += now.accepted) now = Must(model.Step(Ones(), now.step));
    return count;
  });
  for (const int shard : {1, 1, 0, 1, 1}) {
    const int64_t goal = StepOf(model) + 20;
    WaitUntil("the job goes on", [&] { return StepOf(model) >= goal; });
    EXPECT_EQ(cluster.End(shard, SIGTERM), 0);
    if (shard == 1) {
      EXPECT_TRUE(Names(model.Claim("key", kBriefly).status(), cluster, shard));
    }
    cluster.Start(shard);
  }
  is_over = true;
  const int64_t count = accepted.get();
  EXPECT_TRUE(IsAll(Must(model.Pull()).variables.at("w"), -static_cast<double>(count)));
}

TEST(DurableTest, AShardThatWakesToASigtermStillGetsItsLastCheckpoint) {
  const Scratch folder;
  Cluster cluster(2, {"--data-dir", folder.path()});
  const Model model = Open(cluster, "a", VectorModel(kSplitSize));
  Must(model.Checkpoint());
  StepTo(model, 3);
  cluster[1].Freeze();
  EXPECT_TRUE(Names(model.Pull({.call = {.timeout = absl::Seconds(5)}}).status(), cluster, 1));

  cluster[1].process().Signal(SIGTERM);
  EXPECT_EQ(cluster.End(1, SIGCONT), 0);

  cluster.Start(1);
  EXPECT_EQ(Must(model.Pull()).step, 3);
}

TEST(ShardFaultsTest, AStrayProcessThatCallsItselfAShardDisturbsNothing) {
  const LocalServer server({}, 2);
  const Model model = Open(server, "a", VectorModel(kSplitSize));
  StepTo(model, 2);

  const Server stray =
      Must(Server::Start({.shards = {server.address(0), server.address(1)}, .shard = 1}));
  const Client misled = ConnectAs(stray.address());
  WaitUntil("the stray has been turned away", [&] {
    const absl::Status status = Must(misled.JoinModel("m")).Pull({.call = kBriefly}).status();
    return absl::StrContains(status.message(), "does not find this process");
  });

  EXPECT_EQ(Must(model.Pull()).step, 2);
  StepTo(model, 4);
}

TEST(ShardFaultsTest, AShardThatCannotReachTheFirstIsNamed) {
  const Ports ports(3);
  const std::vector<std::string>& at = ports.addresses();
  const Server first = Must(Server::Start({.listen = at[0], .shards = {at[0], at[1]}}));
  const Server second =
      Must(Server::Start({.listen = at[1], .shards = {at[2], at[1]}, .shard = 1}));
  const Client client = ConnectAs(at[0]);
  WaitUntil("the error names it", [&] {
    return absl::StrContains(client.JoinModel("m", kBriefly).status().message(),
                             "shard 1 at " + at[1]);
  });
}

TEST(ShardFaultsTest, StopEndsEveryShardAndTheCallsThatWait) {
  const Scratch folder;
  Cluster cluster(3, {"--data-dir", folder.path()});
  const Model model = Open(cluster, "a", VectorModel(kSplitSize));
  auto waiting = model.PullAsync({.min_step = 1});
  AwaitWaiters(model, 1);

  Must(ConnectAs(cluster.address(2)).StopServer());

  EXPECT_TRUE(Fails(waiting.get(), kUnavailable, {"shutting down"}));
  for (const int shard : {0, 1, 2}) EXPECT_EQ(cluster[shard].process().Wait(), 0);
}

TEST(ShardFaultsTest, InfoReportsAShardThatIsDown) {
  Cluster cluster(3);
  Open(cluster, "a", VectorModel(kSplitSize));
  cluster.End(2, SIGKILL);

  const Client monitor = Must(Connect(cluster.address(1), {.require_all_shards = false}));
  const ServerInfo info = Must(monitor.Info());

  EXPECT_EQ(info.models.size(), 1);
  EXPECT_EQ(info.shards[1].problem, "");
  EXPECT_THAT(info.shards[2].problem, HasSubstr("cannot reach shard 2"));
}

TEST(ShardFaultsTest, WithNoDataFolderARestartEmptiesEveryShard) {
  Cluster cluster(2);
  const Model model = Open(cluster, "a", VectorModel(kSplitSize));
  StepTo(model, 2);
  cluster.Start(1);
  EXPECT_TRUE(Fails(model.Pull(), kNotFound));
  EXPECT_TRUE(IsAll(Must(Open(cluster, "a", VectorModel(kSplitSize)).Pull()).variables.at("w"), 0));
}

TEST(DurableTest, AClusterThatLacksAShardsFolderRefusesToStartAndTouchesNothing) {
  for (const int lost : {0, 1}) {
    const Scratch folder;
    Cluster cluster(2, {"--data-dir", folder / "{shard}"});
    const Model model = Open(cluster, "a", VectorModel(kSplitSize));
    StepTo(model, 2);
    for (const int shard : {0, 1}) ASSERT_EQ(cluster.End(shard, SIGTERM), 0);
    std::filesystem::rename(folder / std::to_string(lost), folder / "away");

    for (const int shard : {1, 0}) cluster.Start(shard);
    EXPECT_EQ(cluster[0].process().Wait(), 1);

    cluster.End(1, SIGKILL);
    std::filesystem::remove_all(folder / std::to_string(lost));
    std::filesystem::rename(folder / "away", folder / std::to_string(lost));
    for (const int shard : {1, 0}) cluster.Start(shard);
    EXPECT_EQ(Must(model.Pull()).step, 2);
  }
}

TEST(ShardFaultsTest, ListsOfShardsThatMakeNoSenseAreRefused) {
  EXPECT_TRUE(Fails(Server::Start({.shard = 1}), kInvalidArgument, {"--shard is 1", "lists 0"}));
  EXPECT_TRUE(Fails(Server::Start({.shards = {"localhost:1", "localhost:1"}}), kInvalidArgument,
                    {"twice"}));
  EXPECT_TRUE(Fails(Server::Start({.shards = {"localhost:0", "localhost:1"}}), kInvalidArgument,
                    {"real port"}));

  const Ports ports(2);
  const std::vector<std::string>& at = ports.addresses();
  const Server first = Must(Server::Start({.listen = at[0], .shards = at}));
  const Server lone = Must(Server::Start({.listen = at[1]}));
  const ClientOptions monitor = {.require_all_shards = false};
  EXPECT_TRUE(Fails(Connect(at[0]), kFailedPrecondition,
                    {"shard 0 of 1", "shard 1 of 2", "same --shards"}));
  WaitUntil("shard 0 says why it waits", [&] {
    return testing::Value(Must(Must(Connect(at[0], monitor)).Info()).warnings,
                          testing::Contains(HasSubstr("it is a lone server")));
  });
}

}  // namespace
}  // namespace gradpool::test
