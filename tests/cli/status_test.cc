#include <csignal>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "cli/display/status_json.h"
#include "cli/display/status_text.h"
#include "tests/cli/command.h"
#include "tests/support/ports.h"

namespace gradpool::test {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;

ServerInfo TroubledCluster() {
  return {.version = "1.2.3",
          .memory_limit = 8 << 20,
          .memory_stored = 3 << 20,
          .memory_in_flight = 512,
          .accumulators = {{"g", true, {.shape = PartialShape{4, 2}}, 1, 2, 3, 4, 5}},
          .models = {{.name = "net",
                      .spec = ScalarModel(),
                      .step = 41,
                      .num_accumulated = 1,
                      .num_waiting = 2,
                      .accepted = 83,
                      .stale = 7,
                      .waiting_for = "step 41 has 1 of 2 gradients",
                      .warnings = {"mind this"},
                      .workers = {{"工作者", true, true, 42, 0, absl::Milliseconds(3)},
                                  {"w1", true, false, 41, 7, absl::Minutes(3), absl::Seconds(1.5)}},
                      .table_rows = {{"user", 9}},
                      .steps_per_second = 12.5,
                      .memory = 2 << 20,
                      .epochs = {{"train", {.finished = 3, .unfinished = 1}}}}},
          .shards = {{"a:1", "", 8 << 20, 3 << 20, 512, 1024, 2048}, {"b:1", "it is out of reach"}},
          .saves_checkpoints = true,
          .last_checkpoint = {{4, "best", absl::Seconds(38), {{"net", 30}}}},
          .failed_checkpoints = 2,
          .warnings = {"the disk is full"}};
}

TEST(StatusTest, TablesLineUp) {
  EXPECT_EQ("\n" + absl::StrJoin(cli::StatusLines("a:1", TroubledCluster()), "\n"), R"(
gradpool 1.2.3 at a:1
memory: 3 MiB stored and 512 B in flight, of 8 MiB
last checkpoint: number 4 tagged "best", 38 s ago; 2 failed
warning: the disk is full

SHARD  ADDRESS  STATE  STORED  IN FLIGHT  LIMIT  RECEIVED   SENT
0      a:1      up      3 MiB      512 B  8 MiB     1 KiB  2 KiB
1      b:1      DOWN
shard 1 is down: it is out of reach

MODEL  STEP  STEPS/S  ACCEPTED  STALE  MEMORY  SAVED
net      41     12.5        83      7   2 MiB  step 30, 38 s ago

net: step 41 has 1 of 2 gradients
  warning: mind this
  table user has 9 rows
  epochs of train: 3 finished, 1 in progress
  WORKER  STATE    ACCEPTED  STALE  LATENESS  LAST HEARD
  工作者  pushed         42      0      0 ms    3 ms ago
  w1      awaited        41      7     1.5 s   3 min ago

ACCUMULATOR  TYPE                   STEP  GRADIENTS  TAKES WAITING  ACCEPTED  STALE
g            sparse float32 [4, 2]     1          2              3         4      5)");
}

TEST(StatusTest, TheJsonKeepsItsShape) {
  EXPECT_EQ(json::parse(cli::StatusJson("a:1", TroubledCluster())), json::parse(R"({
    "version": "1.2.3", "address": "a:1",
    "memory_limit": 8388608, "memory_stored": 3145728, "memory_in_flight": 512,
    "saves_checkpoints": true, "failed_checkpoints": 2, "warnings": ["the disk is full"],
    "last_checkpoint": {"number": 4, "tag": "best", "age_seconds": 38, "steps": {"net": 30}},
    "shards": [
      {"address": "a:1", "up": true, "problem": null, "memory_limit": 8388608,
       "memory_stored": 3145728, "memory_in_flight": 512, "bytes_received": 1024, "bytes_sent": 2048,
       "standby": null},
      {"address": "b:1", "up": false, "problem": "it is out of reach", "memory_limit": 0,
       "memory_stored": 0, "memory_in_flight": 0, "bytes_received": 0, "bytes_sent": 0,
       "standby": null}],
    "models": [
      {"name": "net", "optimizer": "SGD", "step": 41, "steps_per_second": 12.5,
       "waiting_for": "step 41 has 1 of 2 gradients", "num_accumulated": 1, "num_waiting": 2,
       "accepted": 83, "stale": 7, "diverging": false, "memory": 2097152, "table_rows": {"user": 9},
       "epochs": {"train": {"finished": 3, "unfinished": 1}},
       "warnings": ["mind this"], "workers": [
         {"name": "工作者", "holds_lease": true, "pushed": true, "accepted": 42, "stale": 0,
          "outlying": 0, "overflowing": 0, "lateness_seconds": 0, "last_heard_seconds": 0.003},
         {"name": "w1", "holds_lease": true, "pushed": false, "accepted": 41, "stale": 7,
          "outlying": 0, "overflowing": 0, "lateness_seconds": 1.5, "last_heard_seconds": 180}]}],
    "accumulators": [
      {"name": "g", "sparse": true, "dtype": "float32", "global_step": 1, "num_accumulated": 2,
       "num_waiting": 3, "accepted": 4, "stale": 5}]})"));
}

TEST(StatusTest, ShowsWhatAStepWaitsForAndKeepsNamesAsText) {
  const LocalServer server;
  const ModelSpec spec = ScalarModel({.quorum = 2});
  const Model first = Must(server.Connect("w1").OpenModel(kNastyName, spec));
  const Model late = Must(server.Connect(kNastyName).OpenModel(kNastyName, spec));
  Must(server.Connect().OpenAccumulator(kNastyName + "2"));
  Must(first.Push(ScalarGradient(1), 0));
  Must(late.Push(ScalarGradient(1), 0));
  Must(first.Push(ScalarGradient(1), 1));

  const std::string text = OutputOf(Gradpool({"status", server.address()}));
  const std::string data = OutputOf(Gradpool({"status", "--json", server.address()}));

  EXPECT_THAT(text, AllOf(HasSubstr(kNastyNameShown + ": step 1 has 1 of 2 gradients"),
                          ContainsRegex("w1 +pushed +2 +0"), ContainsRegex("z\" +awaited +1 +0")));
  EXPECT_THAT(text + data, testing::MatchesRegex("[ -~\n]*"));
  const json model = json::parse(data).at("models").at(0);
  EXPECT_EQ(model.at("name"), kNastyName);
  EXPECT_GT(model.at("workers").at(0).at("lateness_seconds"), 0);
  EXPECT_EQ(model.at("workers").at(1).at("lateness_seconds"), 0);
}

TEST(StatusTest, CoversAllShardsAndIsHealthyWhileOnlyAnotherFollowerIsDown) {
  const Ports ports(3);
  const Words& shards = ports.addresses();
  const auto serve = [&](int shard) {
    return Served({"--listen", shards[shard], "--shard", std::to_string(shard), "--shards",
                   absl::StrJoin(shards, ","), "--max-memory", "64m"});
  };
  Served daemons[] = {serve(0), serve(1), serve(2)};
  const auto status = [&](int shard) {
    return RunToEnd(Gradpool({"status", shards[shard], "--json", "--timeout", "2s"}));
  };
  ModelSpec spec = ScalarModel();
  spec.tables["user"] = {.dim = 2};
  const Model model = Must(ConnectAs(shards[0]).OpenModel("net", spec));
  Must(model.Lookup({{"user", Ids({1, 2, 3, 4, 5, 6, 7, 8, 9})}}));
  const json whole = json::parse(status(1).text);
  EXPECT_EQ(whole.at("memory_limit"), 192 << 20);
  EXPECT_EQ(whole.at("models").at(0).at("table_rows").at("user"), 9);

  daemons[2].process.Signal(SIGKILL);
  daemons[2].process.Wait();
  const Outcome without = status(1);
  ASSERT_EQ(without.status, 0) << without.text;
  EXPECT_EQ(json::parse(without.text).at("shards").at(1).at("up"), true);
  EXPECT_EQ(json::parse(without.text).at("shards").at(2).at("up"), false);

  daemons[0].process.Signal(SIGKILL);
  daemons[0].process.Wait();
  const Outcome leaderless = status(1);
  EXPECT_EQ(leaderless.status, 1);
  EXPECT_THAT(leaderless.text, HasSubstr(shards[0]));
}

TEST(StatusTest, FailsWhenTheDaemonIsGone) {
  LocalServer server;
  server.Close();
  const Outcome outcome = RunToEnd(Gradpool({"status", server.address(), "--timeout", "100ms"}));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.text, HasSubstr("cannot reach the server at " + server.address()));
}

}  // namespace
}  // namespace gradpool::test
