// Many threads, and much data.
#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

#include "tests/support/local_server.h"

namespace gradpool::test {
namespace {

TEST(LoadTest, OnceEveryAcceptedGradientIsInExactlyOneOfTheRacingTakes) {
  constexpr int kPushers = 16;
  constexpr int kTakers = 3;
  constexpr int kPushesEach = 150;
  constexpr int64_t kSlots = kPushers * kPushesEach;
  const LocalServer server;
  const auto open = [&] {
    return Must(server.Connect().OpenAccumulator("hot", {.reduction = Reduction::kSum}));
  };

  std::vector<double> accepted(kSlots);
  std::vector<double> taken(kSlots);
  std::mutex taken_mutex;
  int64_t takes = 0;
  const auto take = [&](const Accumulator& accumulator, int required, absl::Duration timeout) {
    const auto sum = accumulator.Take(required, {.timeout = timeout});
    if (!sum.ok()) {
      EXPECT_TRUE(Fails(sum, absl::StatusCode::kDeadlineExceeded));
      return;
    }
    const std::scoped_lock lock(taken_mutex);
    for (int64_t slot = 0; slot < kSlots; ++slot) taken[slot] += sum->values<float>()[slot];
    ++takes;
  };
  {
    std::vector<std::jthread> takers(kTakers);
    for (int i = 0; i < kTakers; ++i) {
      takers[i] = std::jthread([&, i, accumulator = open()](const std::stop_token& stop) {
        // So brief that takes also race with their own timeouts.
        while (!stop.stop_requested()) take(accumulator, 1 + 2 * i, absl::Milliseconds(2));
        take(accumulator, 1 + 2 * i, absl::Milliseconds(300));
      });
    }
    std::vector<std::jthread> pushers(kPushers);
    for (int i = 0; i < kPushers; ++i) {
      pushers[i] = std::jthread([&, i, accumulator = open()] {
        for (int slot = i * kPushesEach; slot < (i + 1) * kPushesEach; ++slot) {
          Tensor one_hot = Tensor::Zeros(DType::kFloat32, {kSlots});
          one_hot.mutable_values<float>()[slot] = 1;
          // Some are certain to be fresh, some to be stale, and the rest race with the takes.
          const int64_t steps[] = {INT64_MAX, -1, Must(accumulator.Info()).global_step};
          accepted[slot] = Must(accumulator.Apply(one_hot, steps[std::min(slot % 4, 2)]));
        }
      });
    }
  }
  const Accumulator accumulator = open();
  if (Must(accumulator.Info()).num_accumulated > 0) take(accumulator, 1, kPatience);

  EXPECT_EQ(taken, accepted);
  const AccumulatorInfo info = Must(accumulator.Info());
  EXPECT_EQ(info.global_step, takes);
  EXPECT_EQ(info.accepted, std::ranges::count(accepted, 1));
  EXPECT_GE(info.accepted, kSlots / 4);
  EXPECT_GE(info.stale, kSlots / 4);
}

// A value for each element that no shift by a chunk, or by 2^31 bytes, reproduces.
float Pattern(int64_t index) { return static_cast<float>(index % 1'000'003); }

TEST(FullLoadTest, TwoAndAHalfGibibytesGoThereAndBack) {
  static constexpr int64_t kFloats = int64_t{5} << 27;
  const auto expect_pattern = [](const Tensor& tensor, float factor) {
    ASSERT_EQ(tensor.shape(), Shape{kFloats});
    const float* values = tensor.values<float>().data();
    int64_t same = 0;
    while (same < kFloats && values[same] == factor * Pattern(same)) ++same;
    EXPECT_EQ(same, kFloats);
  };
  Tensor tensor = Tensor::Uninitialized(DType::kFloat32, {kFloats});
  float* values = tensor.mutable_values<float>().data();
  for (int64_t i = 0; i < kFloats; ++i) values[i] = Pattern(i);
  const LocalServer server;
  const Client client = Must(Connect(server.address()));

  const Accumulator accumulator = Must(client.OpenAccumulator("large"));
  ASSERT_TRUE(Must(accumulator.Apply(tensor, 0)));
  expect_pattern(Must(accumulator.Take(1)), 1);

  const Model model =
      Must(client.OpenModel("net", {.variables = {{"w", tensor}}, .optimizer = Sgd{.lr = 3}}));
  expect_pattern(Must(model.Step({{"w", tensor}}, 0)).variables.at("w"), -2);
}

}  // namespace
}  // namespace gradpool::test
