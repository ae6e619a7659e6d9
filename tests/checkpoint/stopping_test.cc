// A daemon does not go while it has steps that it could still save.
#include "absl/strings/str_split.h"
#include "tests/checkpoint/daemons.h"
#include "tests/checkpoint/small_disk.h"

namespace gradpool::test {
namespace {

constexpr int64_t kUnsavedSize = 100'000;

class DurableStopping : public OnShards {
 protected:
  void SetUp() override {
    Must(a_.Checkpoint());
    Must(a_.Push(ones_, 0));
    Must(b_.Step(ones_, 0));
  }

  size_t FailedCheckpoints() const {
    return std::vector<std::string>(absl::StrSplit(daemons_.log(), "was not written")).size() - 1;
  }

  const SmallDisk disk_{folder_.path()};
  Daemons daemons_ = Launch();
  const Model a_ = Open(daemons_, "a", VectorModel(kUnsavedSize, {.quorum = 2}));
  const Model b_ = Open(daemons_, "b", VectorModel(kUnsavedSize, {.quorum = 2}));
  const NamedGradients ones_ = {{"w", Filled(kUnsavedSize, 1)}};
};
INSTANTIATE_TEST_SUITE_P(, DurableStopping, testing::Values(1, 3),
                         testing::PrintToStringParamName());

TEST_P(DurableStopping, AStopThatCannotSaveFailsAndWaitingCallsGoOn) {
  const Accumulator sum = Must(daemons_.Connect().OpenAccumulator("g"));
  Must(a_.Checkpoint());
  disk_.SetFull(daemons_, true);
  Must(a_.Push(ones_, 1));
  Must(b_.Step(ones_, 1));
  auto take = sum.TakeAsync(1);
  auto step = a_.StepAsync(ones_, 2);
  AwaitWaiters(sum, 1);
  AwaitWaiters(b_, 1);

  const Outcome stopped = RunGradpool({"stop", daemons_.address()});

  EXPECT_EQ(stopped.status, 1);
  EXPECT_THAT(stopped.text, HasSubstr(disk_.complaint()));
  EXPECT_THAT(stopped.text, HasSubstr("--force"));
  EXPECT_TRUE(Must(b_.Step(ones_, 2)).accepted);
  EXPECT_TRUE(Must(step.get()).accepted);
  Must(sum.Apply(Floats({7}), 0));
  EXPECT_EQ(Must(take.get()).item(), 7);

  disk_.SetFull(daemons_, false);
  auto waiting = a_.PullAsync({.min_step = 9});
  AwaitWaiters(b_, 1);
  EXPECT_EQ(RunGradpool({"stop", daemons_.address()}).status, 0);
  EXPECT_TRUE(Fails(waiting.get(), kUnavailable, {"shutting down"}));
  EXPECT_EQ(daemons_.Wait(), Everywhere(0));
  daemons_.Start();
  EXPECT_TRUE(IsAll(Must(a_.Pull()).variables.at("w"), -3));
}

TEST_P(DurableStopping, AFullDiskHoldsUpNoStopThatHasNothingToSave) {
  Must(a_.Checkpoint());
  disk_.SetFull(daemons_, true);
  EXPECT_EQ(RunGradpool({"stop", daemons_.address()}).status, 0);
  EXPECT_EQ(daemons_.Wait(), Everywhere(0));
}

TEST_P(DurableStopping, ADiskThatCannotBeReadIsNoReasonToGiveUp) {
  const std::string lock = folder_ / "shard-0.lock";
  WaitUntil("a folder is in the lock's place", [&] {
    std::error_code beaten_to_it;
    return fs::remove(lock) && fs::create_directory(lock, beaten_to_it);
  });
  EXPECT_EQ(RunGradpool({"stop", daemons_.address()}).status, 1);
  fs::remove(lock);
  EXPECT_EQ(RunGradpool({"stop", daemons_.address()}).status, 0);
  daemons_.Wait();
  daemons_.Start();
  EXPECT_TRUE(IsAll(Must(a_.Pull()).variables.at("w"), -1));
}

TEST_P(DurableStopping, ForceEndsItAnywayAndSaysWhatIsLost) {
  disk_.SetFull(daemons_, true);

  const Outcome stopped = RunGradpool({"stop", daemons_.address(), "--force"});

  EXPECT_EQ(stopped.status, 0);
  EXPECT_THAT(stopped.text, HasSubstr("stopped with no last checkpoint"));
  EXPECT_EQ(daemons_.Wait(), Everywhere(1));
}

TEST_P(DurableStopping, AfterSigtermTheLastShardKeepsTryingUntilTheDiskHasRoom) {
  disk_.SetFull(daemons_, true);
  const int last = GetParam() - 1;
  daemons_[last].Signal(SIGTERM);
  WaitUntil("it has failed twice", [&] { return FailedCheckpoints() >= 2; });
  daemons_[last].Signal(SIGTERM);

  disk_.SetFull(daemons_, false);

  EXPECT_EQ(daemons_.Wait(last), 0);
  daemons_.CrashAndRestart();
  EXPECT_TRUE(IsAll(Must(a_.Pull()).variables.at("w"), -1));
}

TEST_P(DurableStopping, ADaemonThatKeepsTryingGivesUpWhenItIsForced) {
  disk_.SetFull(daemons_, true);
  daemons_[0].Signal(SIGTERM);
  WaitUntil("it has failed", [&] { return FailedCheckpoints() >= 1; });

  EXPECT_EQ(RunGradpool({"stop", daemons_.address()}).status, 1);
  EXPECT_EQ(RunGradpool({"stop", daemons_.address(), "--force"}).status, 0);

  EXPECT_EQ(daemons_.Wait(), Everywhere(1));
}

TEST_P(DurableStopping, ASecondInterruptGivesUp) {
  disk_.SetFull(daemons_, true);
  daemons_[0].Signal(SIGINT);
  WaitUntil("it has failed", [&] { return FailedCheckpoints() >= 1; });
  daemons_[0].Signal(SIGINT);
  EXPECT_EQ(daemons_.Wait(0), 1);
}

// Each waits for longer than a silent shard is otherwise borne with.
class DurableStoppingInACluster : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, DurableStoppingInACluster, testing::Values(0, 1),
                         testing::PrintToStringParamName());

TEST_P(DurableStoppingInACluster, AShardOutwaitsAnotherThatIsFrozen) {
  const int leaving = GetParam();
  const Scratch folder;
  Daemons daemons(folder.path(), 2);
  const Model model = Open(daemons, "a", VectorModel(kUnsavedSize));
  Must(model.Checkpoint());
  Must(model.Step({{"w", Filled(kUnsavedSize, 1)}}, 0));

  daemons[1 - leaving].Signal(SIGSTOP);
  daemons[leaving].Signal(SIGTERM);
  const std::string report = leaving == 0 ? "was not written" : "has not answered for 30";
  WaitUntil("the silence is reported",
            [&] { return daemons.log().find(report) != std::string::npos; });
  daemons[1 - leaving].Signal(SIGCONT);

  EXPECT_EQ(daemons.Wait(leaving), 0);
  daemons.CrashAndRestart();
  EXPECT_TRUE(IsAll(Must(model.Pull()).variables.at("w"), -1));
}

}  // namespace
}  // namespace gradpool::test
