// Once: a call whose connection is cut, at whatever byte, has the effect of one call.
#include <random>

#include "tests/client/helpers.h"
#include "tests/support/proxy.h"

namespace gradpool::test {
namespace {

using Direction = Proxy::Direction;
using enum Proxy::Direction;
using enum Proxy::Fault;

// Makes its n-th call, from 0, and checks that exactly n + 1 have had their effect.
using Exchange = std::function<void(int64_t n)>;

// The parameter is the number of elements in the payload.
class OnceTest : public testing::TestWithParam<int64_t> {
 protected:
  // `prepare` runs before each `exchange`, and uses the direct client.
  void CutEverywhere(const Exchange& exchange, const Exchange& prepare = [](int64_t) {}) {
    exchange_ = exchange;
    prepare_ = prepare;
    for (const Direction direction : {kToServer, kToClient}) {
      size() < kChunkedSize ? CutAtEveryByte(direction) : CutAtRandomBytes(direction);
    }
  }

  int64_t size() const { return GetParam(); }

  LocalServer server;
  Proxy proxy{server.address()};
  Client direct = server.Connect("direct");
  Client client = ConnectThrough(proxy, "proxied");

 private:
  // Whether the exchange was long enough to be cut.
  bool CutAt(uint64_t byte, Direction direction, Proxy::Fault fault) {
    SCOPED_TRACE(testing::Message() << "cut after " << byte << " bytes to the "
                                    << (direction == kToServer ? "server" : "client")
                                    << (fault == kCut ? "" : ", unknown to the server"));
    prepare_(exchanges_);
    Must(client.Info());  // Reconnects, so that the bytes counted are those of the exchange.
    const uint64_t before = proxy.passed(direction);
    proxy.StrikeAfter(byte, direction, fault);
    exchange_(exchanges_++);
    length_ = proxy.passed(direction) - before;
    proxy.Heal();
    return proxy.has_struck();
  }

  void CutAtEveryByte(Direction direction) {
    uint64_t byte = 0;
    while (CutAt(byte, direction, kCut) && !HasFailure()) CutAt(byte++, direction, kCutClient);
    EXPECT_GT(byte, 14) << "no message is shorter than its HTTP/2 and gRPC headers";
  }

  void CutAtRandomBytes(Direction direction) {
    constexpr int kCuts = 10;
    ASSERT_FALSE(CutAt(INT64_MAX, direction, kCut));
    std::uniform_int_distribution<uint64_t> pick(0, length_);
    std::mt19937_64 random(/*seed=*/7);
    int struck = 0;
    for (int i = 0; i < kCuts && !HasFailure(); ++i) {
      struck += CutAt(pick(random), direction, i % 2 == 0 ? kCut : kCutClient);
    }
    EXPECT_GT(struck, 0);
  }

  Exchange exchange_;
  Exchange prepare_;
  int64_t exchanges_ = 0;
  uint64_t length_ = 0;  // Of the latest exchange, in the direction of its cut.
};

INSTANTIATE_TEST_SUITE_P(, OnceTest, testing::Values(1, kChunkedSize),
                         [](const auto& size) { return size.param == 1 ? "Small" : "Chunked"; });

// Nothing but the call's identity keeps a second copy of these pushes out.
TEST_P(OnceTest, APushCountsOnce) {
  const ModelSpec spec =
      VectorModel(size(), {.quorum = 1, .max_staleness = std::nullopt, .repeat_pushes = true});
  const Model witness = Must(direct.OpenModel("m", spec));
  const Model model = Must(client.JoinModel("m"));
  const Tensor ones = Filled(size(), 1);
  CutEverywhere([&](int64_t n) {
    const Verdict verdict = Must(model.Push({{"w", ones}}, n));
    EXPECT_TRUE(verdict.accepted);
    EXPECT_EQ(verdict.step, n + 1);
    EXPECT_TRUE(IsAll(Must(witness.Pull()).variables.at("w"), -(n + 1)));
  });
}

// Judged afresh, a second copy would be stale, and its worker would do its batch again.
TEST_P(OnceTest, AStepGetsTheVerdictOfItsFirstCopy) {
  const Model model = Must(client.OpenModel("m", VectorModel(size(), {.quorum = 1})));
  const Tensor ones = Filled(size(), 1);
  CutEverywhere([&](int64_t n) {
    const StepResult result = Must(model.Step({{"w", ones}}, n));
    EXPECT_TRUE(result.accepted);
    EXPECT_EQ(result.step, n + 1);
    EXPECT_TRUE(IsAll(result.variables.at("w"), -(n + 1)));
  });
  EXPECT_EQ(Must(model.Info()).stale, 0);
}

TEST_P(OnceTest, AnApplyCountsOnce) {
  const Accumulator witness = Must(direct.OpenAccumulator("g", {.reduction = Reduction::kSum}));
  const Accumulator sum = Must(client.OpenAccumulator("g", {.reduction = Reduction::kSum}));
  const Tensor ones = Filled(size(), 1);
  CutEverywhere([&](int64_t n) {
    EXPECT_TRUE(Must(sum.Apply(ones, INT64_MAX)));
    EXPECT_TRUE(IsAll(Must(witness.Take(1)), 1));
    EXPECT_EQ(Must(witness.Info()).accepted, n + 1);
  });
}

TEST_P(OnceTest, ADenseTakeIsServedOnce) {
  const Accumulator witness = Must(direct.OpenAccumulator("g"));
  const Accumulator mean = Must(client.OpenAccumulator("g"));
  CutEverywhere(
      [&](int64_t n) {
        EXPECT_TRUE(IsAll(Must(mean.Take(1)), n));
        EXPECT_EQ(Must(witness.Info()).global_step, n + 1);
      },
      [&](int64_t n) { EXPECT_TRUE(Must(witness.Apply(Filled(size(), n), n))); });
}

TEST_P(OnceTest, ASparseTakeIsServedOnce) {
  const SparseAccumulator witness = Must(direct.OpenSparseAccumulator("e"));
  const SparseAccumulator mean = Must(client.OpenSparseAccumulator("e"));
  CutEverywhere(
      [&](int64_t n) {
        const IndexedSlices taken = Must(mean.Take(1));
        EXPECT_EQ(taken.indices.item(), n);
        EXPECT_TRUE(IsAll(taken.values, n));
        EXPECT_EQ(Must(witness.Info()).global_step, n + 1);
      },
      [&](int64_t n) {
        EXPECT_TRUE(Must(witness.Apply({Ids({n}), Filled(size(), n).Reshape({1, size()})}, n)));
      });
}

// With no gradient waiting, each copy of an assign would make a step.
TEST_P(OnceTest, AnAssignMakesOneStep) {
  const Model witness = Must(direct.OpenModel("m", {.variables = VectorModel(size()).variables}));
  const Model model = Must(client.JoinModel("m"));
  CutEverywhere([&](int64_t n) {
    EXPECT_EQ(Must(model.Assign({{"w", Filled(size(), n)}})), n + 1);
    const Snapshot now = Must(witness.Pull());
    EXPECT_EQ(now.step, n + 1);
    EXPECT_TRUE(IsAll(now.variables.at("w"), n));
  });
}

TEST_P(OnceTest, TheCreatorOfAModelHearsThatItCreatedIt) {
  const ModelSpec spec = {.variables = {{"w", Filled(size(), 3)}}};
  CutEverywhere([&](int64_t) {
    EXPECT_TRUE(Must(client.OpenModel("m", spec, {.if_exists = IfExists::kError})).created());
    EXPECT_TRUE(IsAll(Must(Must(direct.JoinModel("m")).Pull()).variables.at("w"), 3));
    Must(direct.Delete("m"));
  });
}

// For calls that have no payload.
class SmallOnceTest : public OnceTest {};
INSTANTIATE_TEST_SUITE_P(, SmallOnceTest, testing::Values(1), [](const auto&) { return "Small"; });

TEST_P(SmallOnceTest, TheCreatorOfAnAccumulatorHearsThatItCreatedIt) {
  CutEverywhere([&](int64_t) {
    EXPECT_TRUE(Must(client.OpenAccumulator("g", {}, {.if_exists = IfExists::kError})).created());
    Must(direct.Delete("g"));
  });
}

TEST_P(SmallOnceTest, ADeleteSucceedsOnce) {
  CutEverywhere([&](int64_t) { Must(client.Delete("g")); },
                [&](int64_t) { EXPECT_TRUE(Must(direct.OpenAccumulator("g")).created()); });
}

TEST_P(SmallOnceTest, TheWinnerOfAClaimHearsThatItWon) {
  const Model witness = Must(direct.OpenModel("m", ScalarModel()));
  const Model model = Must(client.JoinModel("m"));
  CutEverywhere([&](int64_t n) {
    EXPECT_TRUE(Must(model.Claim(std::to_string(n))));
    EXPECT_FALSE(Must(witness.Claim(std::to_string(n))));
  });
}

TEST_P(SmallOnceTest, AClaimForAPartGetsOnePart) {
  const Model model = Must(client.OpenModel("m", ScalarModel()));
  CutEverywhere([&](int64_t n) {
    const PartClaim claim = Must(model.ClaimPart(std::to_string(n), 2));
    EXPECT_EQ(claim.part, 0);
  });
}

TEST_P(SmallOnceTest, ALookupIsOneSighting) {
  const ModelSpec spec = {.tables = {{"t", {.dim = 1, .admit_after = 2}}}, .optimizer = Sgd{}};
  const Model witness = Must(direct.OpenModel("m", spec));
  const Model model = Must(client.JoinModel("m"));
  CutEverywhere([&](int64_t n) {
    RowsOf(model, {n});
    EXPECT_EQ(Must(witness.Info()).table_rows.at("t"), n);
    RowsOf(witness, {n});
    EXPECT_EQ(Must(witness.Info()).table_rows.at("t"), n + 1);
  });
}

TEST(OnceWhileWaitingTest, ARetryTakesThePlaceOfTheCallThatWasCut) {
  const LocalServer server;
  Proxy proxy(server.address());
  const Client client = ConnectThrough(proxy, "a");
  const Model model = Must(client.OpenModel("m", ScalarModel({.quorum = 2})));
  const Accumulator sum = Must(client.OpenAccumulator("g"));
  const Model other = Open(server, "b", ScalarModel({.quorum = 2}));
  auto step = model.StepAsync(ScalarGradient(1), 0);
  auto take = sum.TakeAsync(1);
  AwaitWaiters(model, 1);
  AwaitWaiters(sum, 1);

  for (const Proxy::Fault fault : {kCutClient, kCut, kCutClient}) {
    proxy.StrikeAfter(1, kToServer, fault);
    Must(client.Info());
  }
  Push(other, 3, 0);
  Must(sum.Apply(Floats({5}), 0));

  const StepResult result = Must(step.get());
  EXPECT_TRUE(result.accepted);
  EXPECT_EQ(W(result), -2);
  EXPECT_EQ(Must(take.get()).item(), 5);
  EXPECT_EQ(Must(sum.Info()).num_waiting, 0);
}

TEST(OnceWhileWaitingTest, ATakeThatWasServedUnheardPassesItsResultToTheNext) {
  const LocalServer server;
  Proxy proxy(server.address());
  const Accumulator witness = Must(server.Connect().OpenAccumulator("g"));
  const Accumulator sum = Must(ConnectThrough(proxy).OpenAccumulator("g"));
  auto take = sum.TakeAsync(1, {.interrupted = [&] { return Must(witness.Info()).accepted > 0; }});
  AwaitWaiters(witness, 1);
  proxy.Freeze();
  Must(witness.Apply(Floats({3}), 0));
  EXPECT_TRUE(Fails(take.get(), kCancelled));
  proxy.Heal();
  Must(sum.Apply(Floats({4}), 1));

  EXPECT_EQ(Must(sum.Take(1)).item(), 3);
  EXPECT_EQ(Must(sum.Take(1)).item(), 4);
}

}  // namespace
}  // namespace gradpool::test
