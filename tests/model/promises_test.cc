// The promises, as a hosted model keeps them.
#include <cmath>

#include "tests/model/model_fixture.h"

namespace gradpool::test {
namespace {

using enum absl::StatusCode;
using absl::Seconds;
using testing::HasSubstr;

using Fresh = ModelFixture;
using Whole = ModelFixture;
using Once = ModelFixture;
using Untorn = ModelFixture;
using Unblocked = ModelFixture;
using Explained = ModelFixture;

// Reads as a server does: it keeps the loan and the address, but not the version.
class SlowReader {
 public:
  explicit SlowReader(Reading reading)
      : element_(reading.version->variables.at("w").values<double>().data()),
        loan_(std::move(reading.loan)) {}

  std::optional<double> Read() {
    const Grip grip = loan_();
    return grip.hold ? std::optional(*element_) : std::nullopt;
  }

 private:
  const double* element_;
  Loan loan_;
};

TEST_F(Fresh, AdmitsGradientsUpToMaxStalenessOld) {
  const struct {
    std::optional<int64_t> max_staleness;
    int64_t local_step;
    bool accepted;
  } cases[] = {{0, 10, true}, {0, 9, false},         {2, 8, true},
               {2, 7, false}, {2, INT64_MIN, false}, {std::nullopt, INT64_MIN, true}};
  for (const auto& c : cases) {
    Create({.max_staleness = c.max_staleness});
    Load(10, 0);
    EXPECT_EQ(PushFor(c.local_step, "a").accepted, c.accepted) << c.local_step;
    EXPECT_EQ(w(), c.accepted ? -1 : 0);
    EXPECT_EQ(model_->Info().stale, c.accepted ? 0 : 1);
  }
}

TEST_F(Fresh, DiscountsAnOldGradientByItsAge) {
  Create({.max_staleness = 5, .staleness_discount = 0.5});
  Load(3, 0);
  PushFor(0, "a", 8);
  EXPECT_EQ(w(), -4);
}

TEST_F(Fresh, RefusesAStepThatTheModelHasNotReached) {
  Create({.max_staleness = std::nullopt});
  PushRequest request = Request("a");
  request.stamp.local_step = 1;
  EXPECT_TRUE(Fails(Push(std::move(request)), kInvalidArgument, {"local_step is 1", "step 0"}));
}

TEST_F(Fresh, AStaleStepReturnsTheCurrentWeightsAtOnce) {
  Create({});
  PushRequest late = Request("b");
  Push("a", 3);
  const auto reply = Step(std::move(late));
  EXPECT_FALSE(reply.value().verdict.accepted);
  EXPECT_EQ(W(reply.value().reading), -3);
}

TEST_F(Fresh, AfterALoadEarlierPushesAreStaleAndWaitingStepsEnd) {
  Create({.quorum = 2});
  Load(9, 0);
  const auto waiting = Step(Request("a", 100));
  PushRequest ahead = Request("b", 100);
  Load(2, 7);
  EXPECT_FALSE(waiting.value().verdict.accepted);
  EXPECT_EQ(W(waiting.value().reading), 7);
  EXPECT_FALSE(Must(Push(std::move(ahead))).accepted);
  Push("a");
  Push("b");
  EXPECT_EQ(w(), 6);
}

TEST_F(Whole, APushThatIsRefusedOrCutChangesNothing) {
  Create({});
  EXPECT_TRUE(Fails(Push(Request("a", INFINITY)), kInvalidArgument, {"\"w\""}));
  PushRequest unknown = Request("a");
  unknown.bundle.gradients["x"] = Tensor::Scalar(1.0);
  EXPECT_TRUE(Fails(Push(std::move(unknown)), kInvalidArgument, {"\"x\""}));
  PushRequest header = Request("a");
  header.bundle.gradients["w"] = Tensor::Outline(DType::kFloat64, {});
  header.riders.hyperparameters[""]["lr"] = 9;
  header.is_preview = true;
  EXPECT_EQ(Must(model_->Push(std::move(header))), std::nullopt);

  EXPECT_EQ(holders(), "");
  Push("a", 2);
  EXPECT_EQ(w(), -2);
}

TEST_F(Once, ARetryIsKnownBeforeItsStepIsJudged) {
  Create({});
  PushRequest original = Request("a");
  PushRequest retry = Request("a");
  original.call = {1, 1, 0};
  retry.call = {1, 1, 1};
  Must(Push(std::move(original)));
  EXPECT_TRUE(Step(std::move(retry)).value().verdict.accepted);
  EXPECT_EQ(w(), -1);
}

TEST_F(Once, AStepThatHasWaitedLongCanStillBeRetried) {
  Create({.quorum = 2});
  const auto attempt = [&](uint32_t number) {
    PushRequest request = Request("a");
    request.call = {1, 1, number};
    request.stamp.local_step = 0;
    return Step(std::move(request));
  };
  const auto first = attempt(0);
  clock.Advance(3 * kReplyRetention);
  const auto second = attempt(1);
  EXPECT_TRUE(model_->Cancel(first.id));
  clock.Advance(3 * kReplyRetention);
  Push("b");
  EXPECT_TRUE(second.value().verdict.accepted);
  clock.Advance(kReplyRetention - Seconds(1));
  EXPECT_TRUE(attempt(2).value().verdict.accepted);

  // The verdict is not kept for ever.
  clock.Advance(2 * kReplyRetention);
  PushRequest forgotten = Request("a");
  forgotten.call = {1, 1, 3, 2 * kReplyRetention};
  EXPECT_TRUE(Fails(Push(std::move(forgotten)), kDataLoss));
}

TEST_F(Once, ARetriedLoadSucceedsThoughThereIsNoRoomForItsRowsTwice) {
  const ModelSpec spec = {.tables = {{"t", {.dim = 1}}}, .optimizer = Sgd{}};
  model_ = Must(LoneModel::Create(spec, 1, runtime()));
  const ModelState state = {.tables = {{"t", {Ids({7}), Tensor::Of<float>({1, 1}, {3})}}}};
  Must(model_->Load({1, 1, 0}, state, 2));
  executor.RunAll();
  const MemoryBudget::Usage usage = budget->usage();
  Charge rest = budget->StoreNothing();
  rest.ForceResize(usage.limit - usage.stored);

  EXPECT_EQ(model_->Load({1, 1, 1}, state, 3), absl::OkStatus());
  EXPECT_TRUE(Fails(model_->Load({1, 2, 0}, state, 4), kResourceExhausted));
  EXPECT_EQ(model_->incarnation(), 2);
}

TEST_F(Once, ACancelledStepLeavesItsPushCounted) {
  Create({.quorum = 2});
  const auto reply = Step(Request("a", 2));
  EXPECT_TRUE(model_->Cancel(reply.id));
  Push("b", 4);
  EXPECT_EQ(w(), -3);
  EXPECT_TRUE(reply.is_waiting());
}

TEST_F(Untorn, AReadSeesTheStepAtWhichItWasDueThoughTheSumsAreBehind) {
  Create({});
  model_->State([](const auto&) {});  // Holds up the strand until the executor runs.
  const auto first = Step(Request("a"));
  const auto second = Step(Request("a"));
  EXPECT_EQ(step(), 2);
  EXPECT_TRUE(first.is_waiting());
  executor.RunAll();
  EXPECT_EQ(first.value().reading.version->step, 1);
  EXPECT_EQ(W(first.value().reading), -1);
  EXPECT_EQ(W(second.value().reading), -2);
}

TEST_F(Unblocked, StepsGoOnPastSlowReadersAndEachKeepsItsVersion) {
  Create({});
  std::vector<SlowReader> readers;
  for (int i = 0; i < 5; ++i) {
    readers.emplace_back(std::move(Pull().value()));
    Push("a");
    EXPECT_EQ(budget->usage().in_flight, readers.size() * sizeof(double));
  }
  for (int i = 0; i < 5; ++i) EXPECT_EQ(readers[i].Read(), -i);
  readers.clear();
  EXPECT_EQ(budget->usage().in_flight, 0);
}

TEST_F(Unblocked, StepsGoOnPastSlowReadersWhenThereIsRoomForOneOlderVersion) {
  Create({});
  const Charge rest = LendAllBut(sizeof(double));
  std::vector<SlowReader> readers;
  for (int i = 0; i < 5; ++i) {
    readers.emplace_back(std::move(Pull().value()));
    EXPECT_EQ(readers.back().Read(), -i);
    EXPECT_EQ(budget->usage().in_flight, i == 0 ? 0 : sizeof(double));
    Push("a");
  }
  EXPECT_EQ(w(), -5);
  EXPECT_EQ(readers[0].Read(), 0);
  for (int i = 1; i < 5; ++i) EXPECT_EQ(readers[i].Read(), std::nullopt);
  readers.erase(readers.begin());
  EXPECT_EQ(budget->usage().in_flight, 0);
}

TEST_F(Unblocked, TheNextReaderMayKeepItsVersionOnceTheOldestHasFinished) {
  Create({});
  std::optional<SlowReader> oldest(std::move(Pull().value()));
  Push("a");
  SlowReader next(std::move(Pull().value()));
  oldest.reset();
  EXPECT_EQ(next.Read(), -1);
  Push("a");
  EXPECT_EQ(next.Read(), -1);
}

TEST_F(Explained, AStepNamesWhoIsMissingTheMostSilentFirst) {
  Create({.lease = Seconds(60)});
  Load(41, 0);
  Join({"w1", "w2", "w3", "w4"});
  clock.Advance(Seconds(36));
  model_->Heartbeat("w2", 1);
  clock.Advance(Seconds(2));
  Push("w1");
  Push("w4");
  EXPECT_EQ(model_->Explain(),
            "step 41 has 2 of 4 gradients; \"w3\" has not pushed, last heard 38 s ago; "
            "\"w2\" has not pushed, last heard 2 s ago");
}

TEST_F(Explained, AQuorumThatCannotBeMetNamesItsSettingAndWhoIsGone) {
  const std::pair<Settings, std::string> cases[] = {{{.quorum = 2}, "fixed at 2"},
                                                    {{.min_quorum = 2}, "min_quorum is 2"},
                                                    {{.start_quorum = 2}, "start_quorum is 2"}};
  for (const auto& [settings, words] : cases) {
    Create(settings);
    Join({"a", "b"});
    model_->Disconnect("b", 1);
    Push("a");
    EXPECT_THAT(model_->Explain(), testing::AllOf(HasSubstr(words), HasSubstr("\"b\" is gone")));
  }
}

TEST_F(Explained, TheMessageStaysShortWithManyWorkers) {
  Create({});
  for (int i = 0; i < 100; ++i) Join({std::to_string(i)});
  EXPECT_THAT(model_->Explain(), testing::EndsWith("; and 96 more"));
}

TEST_F(Explained, TwentyStalePushesInARowAreAWarningUntilOneIsAccepted) {
  Create({});
  for (int64_t i = 1; i <= kStaleStreakWarning; ++i) {
    EXPECT_THAT(model_->Info().warnings, testing::IsEmpty());
    EXPECT_EQ(PushFor(-1, "a").stale_streak, i);
  }
  EXPECT_THAT(model_->Info().warnings,
              testing::ElementsAre(HasSubstr("20 pushes of worker \"a\"")));
  EXPECT_EQ(Push("a").stale_streak, 0);
  EXPECT_THAT(model_->Info().warnings, testing::IsEmpty());
}

TEST_F(Explained, ClosingTellsWaitersAndLaterCallersWhy) {
  Create({.quorum = 2});
  const auto reply = Step(Request("a"));
  const auto pull = Pull(5);
  model_->Close(absl::NotFoundError("deleted"));
  EXPECT_TRUE(Fails(reply.result(), kNotFound, {"deleted"}));
  EXPECT_TRUE(Fails(pull.result(), kNotFound, {"deleted"}));
  EXPECT_TRUE(Fails(Pull().result(), kNotFound, {"deleted"}));
  EXPECT_TRUE(Fails(Push(Request("b")), kNotFound, {"deleted"}));
}

}  // namespace
}  // namespace gradpool::test
