// Serving, stopping, and the command line.
#include "tests/cli/command.h"

#include <csignal>
#include <future>

#include "cli/commands/commands.h"

namespace gradpool::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

const CallOptions kBriefly = {.timeout = absl::Milliseconds(50)};

class DaemonTest : public testing::Test {
 protected:
  Served served_{{"--max-memory", "64m"}};
  Process& daemon_ = served_.process;
  const std::string address_ = served_.address;
  const Client client_ = ConnectAs(address_, "w1");
};

TEST_F(DaemonTest, SaysWhereItListensAndNothingElse) {
  EXPECT_THAT(served_.ready, testing::MatchesRegex("listening on 127\\.0\\.0\\.1:[1-9][0-9]*"));
  EXPECT_EQ(Must(client_.Info()).memory_limit, 64U << 20);
  daemon_.Signal(SIGTERM);
  EXPECT_EQ(daemon_.ReadLine(), std::nullopt);
}

TEST_F(DaemonTest, APortInUseIsAnError) {
  const Outcome second = RunToEnd(Gradpool({"serve", "--listen", address_}));
  EXPECT_EQ(second.status, 1);
  EXPECT_THAT(second.text, AllOf(HasSubstr(address_), HasSubstr("already in use")));
}

TEST_F(DaemonTest, DeleteRemovesWhatItNamesOnce) {
  Must(client_.OpenAccumulator("g"));
  EXPECT_EQ(RunToEnd(Gradpool({"delete", "g", address_})).status, 0);
  EXPECT_TRUE(Must(client_.Info()).accumulators.empty());
  EXPECT_EQ(RunToEnd(Gradpool({"delete", "g", address_})).status, 1);
}

TEST_F(DaemonTest, OnceATakeThatTimedOutOnAFrozenDaemonLosesNothing) {
  const Accumulator accumulator = Must(client_.OpenAccumulator("g"));
  Must(accumulator.Apply(Floats({7}), 0));
  daemon_.Signal(SIGSTOP);
  WaitUntil("the daemon is frozen", [&] { return !Connect(address_, {}, kBriefly).ok(); });
  EXPECT_TRUE(
      Fails(accumulator.Take(1, kBriefly), absl::StatusCode::kDeadlineExceeded, {address_}));

  daemon_.Signal(
      SIGCONT);  // It now finds the take, and may serve it before it sees that it is over.

  EXPECT_THAT(Must(accumulator.Take(1)).ToDoubles(), testing::ElementsAre(7));
  EXPECT_EQ(Must(accumulator.Info()).global_step, 1);
}

// The parameter is a signal, or 0 for `gradpool stop`.
class ShutdownTest : public DaemonTest, public testing::WithParamInterface<int> {};

TEST_P(ShutdownTest, AnswersTheWaitersAndExitsWithZero) {
  const Accumulator accumulator = Must(client_.OpenAccumulator("g"));
  const Model model = Must(client_.OpenModel("net", ScalarModel({.quorum = 2})));
  auto take = accumulator.TakeAsync(1);
  auto step = model.StepAsync(ScalarGradient(1), 0);
  WaitUntil("both are parked", [&] {
    return Must(accumulator.Info()).num_waiting == 1 && Must(model.Info()).num_waiting == 1;
  });

  if (GetParam() != 0) {
    daemon_.Signal(GetParam());
  } else {
    EXPECT_EQ(RunToEnd(Gradpool({"stop", address_})).status, 0);
  }

  EXPECT_TRUE(Fails(take.get(), absl::StatusCode::kUnavailable, {"\"g\"", "shutting down"}));
  EXPECT_TRUE(Fails(step.get(), absl::StatusCode::kUnavailable, {"\"net\"", "shutting down"}));
  EXPECT_EQ(daemon_.Wait(), 0);
}

INSTANTIATE_TEST_SUITE_P(Ways, ShutdownTest, testing::Values(SIGTERM, SIGINT, 0));

TEST(CommandTest, RunStartsMoreWorkersThanTheSoftLimitOnDescriptorsAllows) {
  const Outcome outcome = RunToEnd(Words{"sh", "-c", R"(ulimit -S -n 64 && exec "$@")", "sh"} +
                                   Gradpool({"run", "-n", "64", "--", "true"}));
  EXPECT_EQ(outcome.status, 0) << outcome.text;
}

TEST(CommandTest, AWrongCommandLineNamesItsFault) {
  const struct {
    Words arguments;
    int status;
    const char* words;
  } kCases[] = {
      {{}, 2, "serve"},
      {{"sevre"}, 2, "\"sevre\"; did you mean serve?"},
      {{"--config", "a", "serve"}, 2, "flags go after the command"},
      {{"serve", "--max-memroy=1g"}, 2, "--max-memroy; did you mean --max-memory?"},
      {{"serve", "--memory", "1g"},
       2,
       "did you mean --in-memory or --no-shared-memory or --max-memory?"},
      {{"serve", "--data_dir", "a"}, 2, "did you mean --data-dir?"},
      {{"serve", "--\x1b[2J"}, 2, "--\\x1b[2J"},
      {{"serve", "7411"}, 2, "no use for \"7411\""},
      {{"serve", "--data-dir", "--insecure"}, 2, "--data-dir lacks its DIR"},
      {{"serve", "--listen", ":0", "--token-file", ""}, 2, "--token-file is empty"},
      {{"serve", "--listen", ":0", "--token-file=", "--insecure"}, 2, "--token-file"},
      {{"status", "--config", ""}, 2, "--config is empty"},
      {{"status", ""}, 2, "ADDRESS is empty"},
      {{"serve", "--log-level", "warn"}, 2, "did you mean warning?"},
      {{"serve", "--keep-checkpoints", "0"}, 2, "at least 1"},
      {{"serve", "--checkpoint-every", "0"}, 2, "or never"},
      {{"run", "python", "train.py"}, 2, "goes after --"},
      {{"delete"}, 2, "NAME is required"},
      {{"completion", "csh"}, 2, "bash, zsh, fish"},
      {{"serve", "--max-memory", "lots"}, 2, "--max-memory"},
      {{"serve", "--max-memory", "0"}, 1, "--max-memory"},
      {{"serve", "--listen", "localhost:http"}, 1, "HOST:PORT"},
      {{"serve", "--listen", "0.0.0.0:0"}, 1, "--insecure"},
      {{"--version"}, 0, "gradpool 0."},
  };
  for (const auto& c : kCases) {
    const Outcome outcome = RunToEnd(Gradpool(c.arguments));
    EXPECT_EQ(outcome.status, c.status) << outcome.text;
    EXPECT_THAT(outcome.text, HasSubstr(c.words));
  }
}

TEST(CommandTest, TheHelpAndTheManualNameEveryFlag) {
  const std::string manual = ReadFile(GRADPOOL_SOURCE "/docs/daemon.md");
  const std::string overview = OutputOf(Gradpool({"--help"}));
  for (const cli::Command& command : cli::AllCommands()) {
    const std::string help = OutputOf(Gradpool({command.name, "--help"}));
    EXPECT_THAT(overview, HasSubstr(command.summary));
    EXPECT_THAT(help, HasSubstr(command.examples.at(0)));
    EXPECT_TRUE(manual.find("`gradpool " + command.name) != std::string::npos) << command.name;
    for (const cli::Flag& flag : command.flags) {
      if (flag.place != cli::Flag::Place::kFlag) continue;
      EXPECT_THAT(help, HasSubstr("--" + flag.name));
      EXPECT_TRUE(manual.find("--" + flag.name) != std::string::npos) << flag.name;
    }
  }
}

}  // namespace
}  // namespace gradpool::test
