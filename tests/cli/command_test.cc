// The built `gradpool` program, run as a user runs it.
#include <csignal>
#include <future>
#include <string>
#include <vector>

#include "base/process.h"
#include "tests/support/eventually.h"
#include "tests/support/local_server.h"

namespace gradpool::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

const CallOptions kBriefly = {.timeout = absl::Milliseconds(50)};

Process Start(std::vector<std::string> arguments, Process::Errors errors) {
  arguments.insert(arguments.begin(), ProgramFolder() + "gradpool");
  return Must(Process::Start(arguments, errors));
}

struct Outcome {
  int status;
  std::string text;
};

Outcome RunToEnd(const std::vector<std::string>& arguments) {
  Process process = Start(arguments, Process::Errors::kWithOutput);
  std::string text;
  while (const auto line = process.ReadLine()) text += *line + "\n";
  return {process.Wait(), text};
}

class DaemonTest : public testing::Test {
 protected:
  Process daemon_ =
      Start({"serve", "--listen", "127.0.0.1:0", "--max-memory", "64m"}, Process::Errors::kInherit);
  const std::string ready_ = daemon_.ReadLine().value();
  const std::string address_ = ready_.substr(ready_.rfind(' ') + 1);
  const Client client_ = ConnectAs(address_, "w1");
};

TEST_F(DaemonTest, SaysWhereItListensAndNothingElse) {
  EXPECT_THAT(ready_, testing::MatchesRegex("listening on 127\\.0\\.0\\.1:[1-9][0-9]*"));
  EXPECT_EQ(Must(client_.Info()).memory_limit, 64U << 20);
  daemon_.Signal(SIGTERM);
  EXPECT_EQ(daemon_.ReadLine(), std::nullopt);
}

TEST_F(DaemonTest, APortInUseIsAnError) {
  const Outcome second = RunToEnd({"serve", "--listen", address_});
  EXPECT_EQ(second.status, 1);
  EXPECT_THAT(second.text, AllOf(HasSubstr(address_), HasSubstr("already in use")));
}

TEST_F(DaemonTest, StatusShowsWhatAStepWaitsForAndKeepsNamesAsText) {
  const Model model = Must(client_.OpenModel("net\x1b[2J", ScalarModel({.quorum = 2})));
  Must(model.Push(ScalarGradient(1), 0));
  const Outcome status = RunToEnd({"status", address_});
  EXPECT_EQ(status.status, 0);
  EXPECT_THAT(status.text,
              AllOf(HasSubstr("step 0 has 1 of 2 gradients"),
                    HasSubstr("worker \"w1\": holds a lease"), Not(HasSubstr("\x1b"))));
}

TEST_F(DaemonTest, DeleteRemovesWhatItNamesOnce) {
  Must(client_.OpenAccumulator("g"));
  EXPECT_EQ(RunToEnd({"delete", "g", address_}).status, 0);
  EXPECT_TRUE(Must(client_.Info()).accumulators.empty());
  EXPECT_EQ(RunToEnd({"delete", "g", address_}).status, 1);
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
    EXPECT_EQ(RunToEnd({"stop", address_}).status, 0);
  }

  EXPECT_TRUE(Fails(take.get(), absl::StatusCode::kUnavailable, {"\"g\"", "shutting down"}));
  EXPECT_TRUE(Fails(step.get(), absl::StatusCode::kUnavailable, {"\"net\"", "shutting down"}));
  EXPECT_EQ(daemon_.Wait(), 0);
}

INSTANTIATE_TEST_SUITE_P(Ways, ShutdownTest, testing::Values(SIGTERM, SIGINT, 0));

TEST(CommandTest, AWrongCommandLineNamesItsFault) {
  const struct {
    std::vector<std::string> arguments;
    int status;
    const char* words;
  } kCases[] = {
      {{}, 2, "serve"},
      {{"sevre"}, 2, "sevre"},
      {{"serve", "--max-memory", "lots"}, 2, "--max-memory"},
      {{"serve", "--max-memory", "0"}, 1, "--max-memory"},
      {{"serve", "--listen", "localhost:http"}, 1, "HOST:PORT"},
      {{"serve", "--listen", "0.0.0.0:0"}, 1, "--insecure"},
      {{"--version"}, 0, "gradpool 0."},
  };
  for (const auto& c : kCases) {
    const Outcome outcome = RunToEnd(c.arguments);
    EXPECT_EQ(outcome.status, c.status) << outcome.text;
    EXPECT_THAT(outcome.text, HasSubstr(c.words));
  }
}

}  // namespace
}  // namespace gradpool::test
