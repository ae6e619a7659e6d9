// A steady batch and local steps, through a real server.
#include <cmath>

#include "tests/client/helpers.h"

namespace gradpool::test {
namespace {

// Weight i of each variable counts how often sample i was trained on.
ModelSpec TwoCounters(int64_t size, const Settings& settings) {
  return {.variables = {{"a", Filled(size, 0)}, {"b", Filled(size, 0)}},
          .optimizer = Sgd{.lr = 1},
          .reduction = Reduction::kSum,
          .settings = settings};
}

TEST(CountedTest, ASteadyBatchHasEachSampleOnceAnEpoch) {
  const LocalServer server;
  InParallel(3, [&](int rank) {
    const Model model = Open(server, std::to_string(rank),
                             TwoCounters(203, {.start_quorum = 3, .target_weight = 8}));
    const Loader loader = Must(model.OpenLoader({.size = 203, .batch_size = 4}));
    Snapshot now = Must(model.Pull());
    while (loader.epoch() < 3) {
      while (const std::optional<Batch> batch = Must(loader.Next())) {
        if (batch->step > now.step) now = Must(model.Pull());
        Tensor gradient = Filled(203, 0);
        for (const int64_t sample : batch->indices) --gradient.mutable_values<float>()[sample];
        const StepResult result = Must(model.Step({{"a", gradient}}, now.step));
        EXPECT_TRUE(result.accepted);
        EXPECT_LE(result.weight, 8 + 3);
        now = result;
      }
    }
    for (const double count : Must(model.Pull()).variables.at("a").ToDoubles())
      EXPECT_NEAR(count, 3, 1e-5);
  });
}

TEST(CountedTest, LocalStepsHaveEachSampleOnceAnEpoch) {
  for (const bool wait : {true, false}) {
    const LocalServer server;
    InParallel(3, [&](int rank) {
      const Model model = Open(server, std::to_string(rank), TwoCounters(203, {.start_quorum = 3}));
      const LocalSteps local =
          Must(model.OpenLocalSteps({.every = 5, .fragments = 2, .wait = wait}));
      const Loader loader = Must(model.OpenLoader({.size = 203, .batch_size = 4}));
      while (loader.epoch() < 3) {
        while (const std::optional<Batch> batch = Must(loader.Next())) {
          for (auto& [name, counts] : local.variables()) {
            for (const int64_t sample : batch->indices) ++counts.mutable_values<float>()[sample];
          }
          Must(local.Step());
        }
      }
      Must(local.Close());
      for (const auto& [name, counts] : local.variables()) EXPECT_TRUE(IsAll(counts, 3)) << name;
    });
  }
}

TEST(AgreedTest, FourBitMergesLeaveTheJobsBitsAndLoseNoProgress) {
  constexpr int64_t kSize = 30'011;
  const LocalServer server;
  const Client client =
      Must(Connect(server.address(), {.compression = Must(ParseCompression("int4"))}));
  const Model model = Must(client.OpenModel("m", VectorModel(kSize)));
  const LocalSteps local = Must(model.OpenLocalSteps({.every = 1}));
  const std::span<float> w = local.variables().at("w").mutable_values<float>();
  for (int step = 0; step < 40; ++step) {
    for (int64_t i = 0; i < kSize; ++i) w[i] += std::sin(static_cast<float>(i));
    Must(local.Step());
  }
  const Tensor jobs = Must(model.Pull()).variables.at("w");
  EXPECT_TRUE(std::ranges::equal(w, jobs.values<float>()));
  for (int64_t i = 0; i < kSize; ++i) ASSERT_NEAR(w[i], 40 * std::sin(static_cast<float>(i)), 0.5);

  const ServerInfo info = Must(client.Info());
  uint64_t bytes = 0;
  for (const ShardInfo& shard : info.shards) bytes += shard.bytes_received + shard.bytes_sent;
  // The creation and two pulls are whole.
  EXPECT_LT(bytes, kSize * (3 * 4 + 2 * 40 * 0.6));
}

TEST(AgreedTest, AnEditReachesAWorkerBetweenMergesAndLeavesItItsProgress) {
  const LocalServer server;
  const Model model = Open(server, "worker", VectorModel(4));
  const LocalSteps local = Must(model.OpenLocalSteps({.every = 1}));
  Must(Open(server, "editor", VectorModel(4)).Edit({{"w", Filled(4, 10)}}));
  local.variables()["w"] = Filled(4, 1);
  Must(local.Step());
  EXPECT_TRUE(IsAll(local.variables().at("w"), 11));
}

}  // namespace
}  // namespace gradpool::test
