// Deposits: the shares of one push that several processes send.
#include "tests/client/helpers.h"

namespace gradpool::test {
namespace {

ModelSpec PairModel(int64_t size, const Settings& settings = {}) {
  ModelSpec spec = VectorModel(size, settings);
  spec.variables["v"] = Filled(size, 0);
  return spec;
}

class DepositTest : public testing::Test {
 protected:
  uint64_t DepositV(double value) const {
    return Must(second.Deposit({{"v", Filled(kChunkedSize, value)}}));
  }
  absl::StatusOr<StepResult> StepW(int64_t local_step, uint64_t deposit) const {
    return first.Step({{"w", Filled(kChunkedSize, 1)}}, local_step, {.deposits = {deposit}});
  }

  LocalServer server;
  Model first = Open(server, "first", PairModel(kChunkedSize));
  Model second = Must(server.Connect().JoinModel("m"));
};

TEST_F(DepositTest, ItCountsWithThePushThatNamesIt) {
  const uint64_t deposit = DepositV(2);
  EXPECT_EQ(StepOf(first), 0);
  const StepResult result = Must(StepW(0, deposit));
  EXPECT_EQ(result.count, 1);
  EXPECT_TRUE(IsAll(result.variables.at("w"), -1));
  EXPECT_TRUE(IsAll(result.variables.at("v"), -2));
}

TEST_F(DepositTest, WholeAPushThatLacksOneChangesNothing) {
  const uint64_t replaced = DepositV(2);
  const uint64_t deposit = DepositV(3);
  EXPECT_EQ(StepW(0, replaced).status().code(), kAborted);
  EXPECT_TRUE(IsAll(Must(StepW(0, deposit)).variables.at("w"), -1));
  EXPECT_EQ(StepW(1, deposit).status().code(), kAborted);
  EXPECT_TRUE(IsAll(Must(first.Pull()).variables.at("v"), -3));
}

TEST_F(DepositTest, ItIsCheckedAsThePushIs) {
  EXPECT_THAT(StepW(0, DepositV(NAN)).status().message(), HasSubstr("NaN"));
  const uint64_t twice = Must(second.Deposit({{"w", Filled(kChunkedSize, 1)}}));
  EXPECT_THAT(StepW(0, twice).status().message(), HasSubstr("twice"));
  Must(StepW(0, DepositV(2)));
  EXPECT_FALSE(Must(StepW(0, DepositV(2))).accepted);
  EXPECT_TRUE(IsAll(Must(first.Pull()).variables.at("v"), -2));
}

TEST_F(DepositTest, OnceARetryGetsTheFirstAnswerThoughItsDepositIsTaken) {
  Proxy proxy(server.address());
  const Model proxied = Open(proxy, "proxied", PairModel(kChunkedSize));
  const uint64_t deposit = DepositV(2);
  proxy.StrikeAfter(100'000, Proxy::Direction::kToClient, Proxy::Fault::kCut);
  const StepResult result = Must(proxied.Step({}, 0, {.deposits = {deposit}}));
  EXPECT_TRUE(proxy.has_struck());
  EXPECT_TRUE(result.accepted);
  EXPECT_TRUE(IsAll(result.variables.at("v"), -2));
}

TEST(BoundedDepositTest, DepositsLeaveRoomForAPush) {
  constexpr int64_t kSize = kMiB;
  const LocalServer server({.max_memory = 64 * kMiB}, 1);
  const Model model = Open(server, "first", PairModel(kSize));
  absl::Status refusal;
  for (int kept = 0; refusal.ok(); ++kept) {
    ASSERT_LT(kept, 16);
    refusal = Must(server.Connect().JoinModel("m")).Deposit({{"v", Filled(kSize, 1)}}).status();
  }
  EXPECT_EQ(refusal.code(), kAborted);
  EXPECT_TRUE(Must(model.Step({{"v", Filled(kSize, 1)}, {"w", Filled(kSize, 1)}}, 0)).accepted);
}

}  // namespace
}  // namespace gradpool::test
