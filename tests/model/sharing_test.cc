// Batches, tasks and the first step, as the model decides them.
#include "tests/model/model_fixture.h"

namespace gradpool::test {
namespace {

using enum BatchOutcome;
using testing::ElementsAre;
using testing::IsEmpty;

class Sharing : public ModelFixture {
 protected:
  BatchRequest Holding(std::vector<Span> kept = {}, int64_t wanted = 1) const {
    return {.dataset = {.size = size_, .batch_size = 2}, .kept = std::move(kept), .wanted = wanted};
  }

  Pending<TakenBatches> Take(const std::string& worker, BatchRequest request,
                             std::optional<Bookmark> unpushed = std::nullopt) {
    Pending<TakenBatches> taken;
    model_->Heartbeat(worker, 1);
    taken.id =
        model_->TakeBatches({worker, "data", std::move(request), unpushed}, taken.Callback());
    return taken;
  }

  std::vector<Span> Next(const std::string& worker) {
    return Take(worker, Holding()).value().grant.queued;
  }

  bool Train(const std::string& worker, std::vector<Span> spans) {
    PushRequest request = Request(worker);
    (request.batches["data"] = Holding({}, 0)).trained = std::move(spans);
    return Must(Push(std::move(request))).accepted;
  }

  Pending<TaskClaim> Begin(const std::string& worker) {
    Pending<TaskClaim> claim;
    model_->Heartbeat(worker, 1);
    claim.id = model_->BeginTask({worker, "key", Now()}, claim.Callback());
    return claim;
  }

  void Enlist(const std::string& worker) {
    Must(model_->Join(worker));
    model_->Heartbeat(worker, 1);
  }

  Bookmark Now() { return {model_->incarnation(), step()}; }

  int64_t size_ = 4;
};

using Counted = Sharing;
using Agreed = Sharing;
using FirstStep = Sharing;

TEST_F(Counted, ABatchThatIsInAStepMakesASecondPushOfItStale) {
  Create({.quorum = 2});
  const std::vector<Span> batch = Next("a");
  EXPECT_TRUE(Train("a", batch));
  EXPECT_FALSE(Train("b", batch));
  EXPECT_TRUE(Train("b", Next("b")));
  EXPECT_FALSE(Train("a", batch));
  EXPECT_EQ(model_->Info().epochs["data"], (EpochCount{.finished = 1, .step = 1}));
}

TEST_F(Counted, ARefusedPushFreesItsBatchForOneWhoWaits) {
  size_ = 2;
  Create({});
  const std::vector<Span> batch = Next("a");
  Pending<TakenBatches> waiting = Take("b", Holding());
  EXPECT_TRUE(waiting.is_waiting());

  PushRequest request = Request("a", NAN);
  (request.batches["data"] = Holding({}, 0)).trained = batch;
  EXPECT_TRUE(Fails(Push(std::move(request)), absl::StatusCode::kInvalidArgument, {"NaN"}));
  EXPECT_EQ(waiting.value().grant.queued, batch);
}

TEST_F(Counted, TheBatchesOfASilentOrStoppedWorkerGoToOneWhoWaits) {
  for (const bool is_silent : {true, false}) {
    size_ = 2;
    Create({.lease = absl::Seconds(is_silent ? 10 : 100), .max_idle = absl::Seconds(20)});
    const std::vector<Span> batch = Next("a");
    Pending<TakenBatches> waiting = Take("b", Holding());
    clock.Advance(absl::Seconds(is_silent ? 9 : 19));
    EXPECT_TRUE(waiting.is_waiting());
    clock.Advance(absl::Seconds(1));
    EXPECT_EQ(waiting.value().grant.queued, batch);
  }
}

TEST_F(Counted, AWorkerWithNothingInHandHoldsUpNoQuorum) {
  for (const Settings& settings : {Settings{},
                                   {.quorum = 2},
                                   {.min_quorum = 2},
                                   {.start_quorum = 2},
                                   {.quorum = 5, .repeat_pushes = true}}) {
    size_ = 2;
    Create(settings);
    Join({"a", "b"});
    const std::vector<Span> batch = Next("a");
    Pending<TakenBatches> b = Take("b", Holding());
    EXPECT_TRUE(Train("a", batch));
    EXPECT_EQ(Take("a", Holding()).value().outcome, kCounted);
    EXPECT_EQ(b.value().outcome, kCounted);
    EXPECT_EQ(step(), 1);
  }
}

TEST_F(Counted, AStepWaitsForATailDespiteBackupsAndADeadline) {
  Create({.backups = 1, .deadline = absl::Seconds(1), .grace = absl::ZeroDuration()});
  const std::vector<Span> tail = Next("a");
  const std::vector<Span> other = Next("b");
  EXPECT_EQ(Take("a", Holding(tail), Now()).value().outcome, kAwaited);

  EXPECT_FALSE(Train("c", tail));
  EXPECT_TRUE(Train("b", other));
  clock.Advance(absl::Seconds(5));
  EXPECT_THAT(model_->Explain(), testing::HasSubstr("the last batches of \"a\""));
  EXPECT_TRUE(Train("a", tail));
  EXPECT_EQ(step(), 1);
}

TEST_F(Counted, APassDoesNotEndOnAStaleTail) {
  Create({.quorum = 1});
  const Bookmark old = Now();
  const std::vector<Span> tail = Next("a");
  EXPECT_TRUE(Train("b", Next("b")));
  EXPECT_EQ(Take("a", Holding(tail), old).value().outcome, kStale);
}

TEST_F(Counted, NoWorkerPrefetchesMoreThanItsShare) {
  size_ = 12;
  Create({.start_quorum = 3});
  EXPECT_THAT(Take("a", Holding({}, 100)).value().grant.queued, ElementsAre(Span{0, 0, 4}));
  EXPECT_THAT(Take("b", Holding({}, 100)).value().grant.queued, ElementsAre(Span{0, 4, 8}));
}

TEST_F(Counted, TheRecordOfAHugeEpochIsOneSpan) {
  size_ = int64_t{1} << 60;
  Create({});
  for (int i = 0; i < 100; ++i) EXPECT_TRUE(Train("a", Next("a")));
  Pending<ModelState> state;
  model_->State(state.Callback());
  executor.RunAll();
  EXPECT_THAT(state.value().data["data"].lacking, ElementsAre(Span{0, 200, size_}));
}

TEST_F(Counted, RequestsThatMakeNoSenseAreRefused) {
  Create({});
  Next("a");
  const auto refusal = [&](auto change) {
    BatchRequest request = Holding();
    change(request);
    return Take("a", request).result().status();
  };
  constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
  EXPECT_TRUE(Fails(refusal([](auto& r) { r.dataset.seed = 7; }), kInvalid, {"seed 0", "seed 7"}));
  EXPECT_TRUE(Fails(refusal([](auto& r) { r.dataset.batch_size = 0; }), kInvalid, {"batch_size"}));
  EXPECT_TRUE(Fails(refusal([](auto& r) { r.epoch = -1; }), kInvalid, {"epoch"}));
  EXPECT_TRUE(Fails(refusal([](auto& r) { r.kept = {{0, 1, 2}}; }), kInvalid, {"not batches"}));
  EXPECT_TRUE(Fails(refusal([](auto& r) { r.queued = {{0, 4, 6}}; }), kInvalid, {"not batches"}));
  EXPECT_TRUE(Fails(refusal([](auto& r) { r.absent = {{0, 0, 2}}; }), kInvalid, {"stream"}));
}

TEST_F(Agreed, ATaskGoesToAWaiterWhenItsWinnerIsGone) {
  Create({});
  EXPECT_TRUE(Begin("a").value().won);
  Pending<TaskClaim> b = Begin("b");
  Pending<TaskClaim> c = Begin("c");
  model_->Disconnect("a", 1);
  EXPECT_TRUE(b.value().won);
  EXPECT_TRUE(c.is_waiting());
  Must(model_->EndTask({}, {"b", "key", Now()}));
  EXPECT_FALSE(c.value().won);
  EXPECT_FALSE(Must(model_->Claim({}, "key")));
}

TEST_F(Agreed, AWaiterGivesUpOnALiveWinnerAfterMaxIdle) {
  Create({.lease = absl::Hours(1), .max_idle = absl::Seconds(20)});
  EXPECT_TRUE(Begin("a").value().won);
  Pending<TaskClaim> b = Begin("b");
  clock.Advance(absl::Seconds(20));
  EXPECT_FALSE(b.value().won);
}

TEST_F(Agreed, WorkOnWeightsThatWereRolledBackFinishesNothing) {
  Create({});
  Push("a");
  const Bookmark undone = Now();
  EXPECT_TRUE(Begin("a").value().won);
  Pending<TaskClaim> b = Begin("b");
  Load(0, 0);
  EXPECT_FALSE(b.value().won);
  Must(model_->EndTask({}, {"a", "key", undone}));
  EXPECT_TRUE(Begin("b").value().won);
}

TEST_F(Agreed, AnEditKeepsThePushesThatWait) {
  Create({.quorum = 2});
  Push("a", 2);
  EXPECT_TRUE(Must(model_->Edit({}, Variables(10), Now())));
  const Bookmark old = Now();
  Push("b", 4);
  EXPECT_FALSE(Must(model_->Edit({}, Variables(0), old)));
  EXPECT_EQ(w(), 7);
}

TEST_F(Agreed, ARateThatIsSetOutranksOneThatIsScheduled) {
  Create({.quorum = 2});
  PushRequest scheduled = Request("a");
  scheduled.riders.scheduled[""]["lr"] = 8;
  PushRequest set = Request("b");
  set.riders.hyperparameters[""]["lr"] = 2;
  Must(Push(std::move(scheduled)));
  EXPECT_EQ(Pull().value().news.hyperparameters[""]["lr"], 1);
  Must(Push(std::move(set)));
  EXPECT_EQ(w(), -2);
  EXPECT_EQ(Pull().value().news.hyperparameters[""]["lr"], 2);
}

TEST_F(Agreed, OnlyALongRunOfIdenticalGradientsDrawsAWarning) {
  Create({.quorum = 2});
  const auto step_with = [&](uint64_t first, uint64_t second) {
    std::string warnings;
    for (const auto& [worker, digest] : {std::pair("a", first), {"b", second}}) {
      PushRequest request = Request(worker);
      request.digest = digest;
      warnings += Must(Push(std::move(request))).warning;
    }
    return warnings;
  };
  for (int i = 1; i < Twins::kStreak; ++i) EXPECT_EQ(step_with(i, i), "");
  EXPECT_EQ(step_with(1, 2), "");
  for (int i = 1; i < Twins::kStreak; ++i) EXPECT_EQ(step_with(i, i) + step_with(0, 0), "");
  EXPECT_THAT(model_->Info().warnings, IsEmpty());
  EXPECT_THAT(step_with(1, 1), testing::HasSubstr("identical"));
  EXPECT_EQ(step_with(1, 1), "");
  EXPECT_EQ(model_->Info().warnings.size(), 1);
}

TEST_F(FirstStep, DoesNotWaitForAWorkerThatHasComeAndGone) {
  Create({.start_quorum = 3});
  for (const char* worker : {"a", "b", "c"}) Enlist(worker);
  Push("a");
  Push("b");
  EXPECT_EQ(step(), 0);
  model_->Disconnect("c", 1);
  EXPECT_EQ(step(), 1);
}

TEST_F(FirstStep, TakesNoScriptThatOnlySetTheModelUpForAWorker) {
  Create({.start_quorum = 2});
  Enlist("setup");
  model_->Disconnect("setup", 1);
  Enlist("a");
  Push("a");
  clock.Advance(absl::Hours(1));
  EXPECT_EQ(step(), 0);
}

TEST_F(FirstStep, WaitsForOneThatNeverCameOnlyUntilStartWait) {
  Create({.start_quorum = 3, .start_wait = absl::Seconds(5)});
  for (const char* worker : {"a", "b"}) Enlist(worker);
  Push("a");
  Push("b");
  EXPECT_TRUE(FlushesAfter(absl::Seconds(5)));
}

}  // namespace
}  // namespace gradpool::test
