#include "server/monitoring/timeline.h"

#include <csignal>
#include <map>
#include <nlohmann/json.hpp>

#include "base/threads/clock.h"
#include "tests/cli/command.h"

namespace gradpool::test {
namespace {

using nlohmann::json;
using server::Timeline;
using testing::ElementsAre;
using testing::HasSubstr;

// "MODEL/TRACK: NAME STEP" for each span. Throws if the file is not JSON or a track has no name.
Words SpansOf(const std::string& path) {
  std::map<int, std::string> models;
  std::map<int, std::string> tracks;
  Words spans;
  for (const json& event : json::parse(ReadFile(path))) {
    const std::string name = event.at("name");
    if (name == "process_name") models[event.at("pid")] = event.at("args").at("name");
    if (name == "thread_name") tracks[event.at("tid")] = event.at("args").at("name");
    if (event.at("ph") != "X") continue;
    EXPECT_GE(event.at("dur"), 0);
    spans.push_back(models.at(event.at("pid")) + "/" + tracks.at(event.at("tid")) + ": " + name +
                    " " + event.at("args").at("step").dump());
  }
  return spans;
}

void RecordSteps(const std::string& path, int steps, uint64_t most_bytes = Timeline::kMostBytes) {
  const auto timeline = Must(Timeline::Start(path, most_bytes));
  const auto observer = timeline->Observe("net");
  const absl::Time now = MonotonicNow();
  for (int step = 0; step < steps; ++step) observer->OnStep(step, 1, now, now, now);
}

TEST(TimelineTest, HasEachPushAndStepEvenAfterAKill) {
  const Scratch scratch;
  const std::string path = scratch / "job.json";
  Served served({"--timeline", path});
  const Model first =
      Must(ConnectAs(served.address, "a").OpenModel("net", ScalarModel({.quorum = 2})));
  const Model second = Must(ConnectAs(served.address, kNastyName).JoinModel("net"));
  Must(first.Push(ScalarGradient(1), 0));
  Must(second.Push(ScalarGradient(1), 0));
  Must(first.Push(ScalarGradient(1), 0));
  WaitUntil("it is written", [&] { return ReadFile(path).find("stale") != std::string::npos; });

  served.process.Signal(SIGKILL);
  served.process.Wait();

  EXPECT_THAT(SpansOf(path), ElementsAre("net/a: push 0", "net/" + kNastyNameShown + ": push 0",
                                         "net/steps: step 0", "net/steps: waiting for the rest 0",
                                         "net/a: stale push 0"));
}

TEST(TimelineTest, ASpanLastsFromItsStartToItsEnd) {
  const Scratch scratch;
  const absl::Time start = MonotonicNow();
  Must(Timeline::Start(scratch / "job.json"))
      ->Observe("net")
      ->OnStep(0, 2, start, start + absl::Seconds(2), start + absl::Seconds(3));

  const json events = json::parse(ReadFile(scratch / "job.json"));
  const json& step = events.at(events.size() - 2);
  EXPECT_EQ(step.at("dur"), 3'000'000);
  EXPECT_EQ(events.back().at("ts"), step.at("ts").get<int64_t>() + 2'000'000);
  EXPECT_EQ(events.back().at("dur"), 1'000'000);
}

TEST(TimelineTest, IsBoundedAndKeepsTheNewest) {
  constexpr uint64_t kMostBytes = 100'000;
  const Scratch scratch;
  RecordSteps(scratch / "job.json", 5000, kMostBytes);

  const Words spans = SpansOf(scratch / "job.json.1") + SpansOf(scratch / "job.json");
  EXPECT_EQ(spans.back(), "net/steps: waiting for the rest 4999");
  EXPECT_EQ(spans.front(), "net/steps: step " + std::to_string(5000 - spans.size() / 2));
  for (const auto& file : std::filesystem::directory_iterator(scratch / "")) {
    EXPECT_LT(file.file_size(), kMostBytes + 40'000);
  }
}

TEST(TimelineTest, OfTheLastRunSurvivesRestarts) {
  const Scratch scratch;
  for (const int steps : {3, 0, 0, 1}) RecordSteps(scratch / "job.json", steps);
  EXPECT_EQ(SpansOf(scratch / "job.json.1").size(), 6U);
  EXPECT_EQ(SpansOf(scratch / "job.json").size(), 2U);
}

TEST(TimelineTest, StaysWholeAndTheJobGoesOnWhenTheFileCannotGrow) {
  const Scratch scratch;
  const std::string path = scratch / "job.json";
  Served served({"--timeline", path}, {"--ignore-signal=XFSZ", "prlimit", "--fsize=2000"});
  const Model model = Must(ConnectAs(served.address).OpenModel("net", ScalarModel()));
  for (int step = 0; step < 20; ++step) Must(model.Step(ScalarGradient(1), step));
  served.process.Signal(SIGTERM);

  EXPECT_EQ(served.process.Wait(), 0);
  EXPECT_THAT(served.log(), HasSubstr("cannot write the timeline"));
  EXPECT_LT(SpansOf(path).size(), 60U);
}

TEST(TimelineTest, NeverTakesThePlaceOfAnotherFile) {
  const Scratch scratch;
  const LocalServer running({.timeline = scratch / "busy.json"});
  const std::pair<std::string, std::string> kCases[] = {
      {scratch.Write("notes", "mine"), "holds something else"},
      {scratch / "busy.json", "another server"},
      {scratch / "", "not a regular file"},
      {scratch / "none/job.json", "No such file"},
  };
  for (const auto& [path, words] : kCases) {
    EXPECT_TRUE(Fails(Server::Start({.timeline = path}), absl::StatusCode::kFailedPrecondition,
                      {path, words}));
  }
  EXPECT_EQ(ReadFile(scratch / "notes"), "mine");
}

}  // namespace
}  // namespace gradpool::test
