// Accumulators that are saved and restored in the middle of a step.
#include <random>

#include "accumulator/hosted_accumulator.h"
#include "tests/support/fake_runtime.h"
#include "tests/support/matchers.h"
#include "tests/support/pending.h"

namespace gradpool::test {
namespace {

using ::testing::ElementsAre;

class DurableAccumulator : public testing::Test, protected FakeRuntime {
 protected:
  SavedAccumulator Save(auto& accumulator) {
    Pending<SavedAccumulator> saved;
    accumulator.Save(saved.Callback());
    executor.RunAll();
    return saved.value();
  }

  template <typename Kind>
  Kind::Gradient Take(HostedAccumulator<Kind>& accumulator, int64_t required) {
    Pending<typename Kind::Gradient> take;
    accumulator.Take({}, required, take.Callback());
    executor.RunAll();
    return take.value();
  }

  Tensor Noise(DType dtype, const Shape& shape) {
    Tensor noise = Tensor::Uninitialized(DType::kFloat64, shape);
    for (double& value : noise.mutable_values<double>()) {
      value = std::normal_distribution()(random_);
    }
    return noise.Cast(dtype);
  }

  std::mt19937_64 random_{1};
};

TEST_F(DurableAccumulator, ARestartChangesNoBitOfADenseMean) {
  for (const DType dtype : {DType::kFloat16, DType::kFloat32, DType::kFloat64}) {
    for (const int before : {0, 1, 3}) {
      const auto original = HostedDense::Create({.dtype = dtype}, 1, runtime());
      Must(original->SetGlobalStep({}, 5));
      Must(original->Apply({}, {1, 4}, Noise(dtype, {50})));
      for (int i = 0; i < before; ++i) Must(original->Apply({}, {1, 5}, Noise(dtype, {50})));
      const SavedAccumulator saved = Save(*original);
      const Tensor more = Noise(dtype, {50});
      Must(original->Apply({}, {1, 5}, more));

      const auto restored = Must(HostedDense::Restore(saved, 2, runtime()));
      EXPECT_FALSE(Must(restored->Apply({}, {1, 5}, more)).accepted);
      Must(restored->Apply({}, {2, 5}, more));
      EXPECT_EQ(restored->Info().accepted, before + 1);
      EXPECT_EQ(restored->Info().stale, 2);
      EXPECT_EQ(Take(*restored, before + 1).ToDoubles(), Take(*original, before + 1).ToDoubles());
      EXPECT_EQ(restored->Info().global_step, 6);
    }
  }
}

TEST_F(DurableAccumulator, ARestartChangesNoBitOfASparseMean) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    const auto original = HostedSparse::Create({.dtype = dtype, .shape = {9, 20}}, 1, runtime());
    Must(original->Apply({}, {}, {Ids({3, 1, 3}), Noise(dtype, {3, 20})}));
    Must(original->Apply({}, {}, {Ids({3, 8}), Noise(dtype, {2, 20})}));
    const SavedAccumulator saved = Save(*original);
    EXPECT_THAT(saved.row_counts.ToDoubles(), ElementsAre(1, 2, 1));

    const auto restored = Must(HostedSparse::Restore(saved, 2, runtime()));
    const IndexedSlices more = {Ids({0, 3, 1}), Noise(dtype, {3, 20})};
    for (const auto& accumulator : {original, restored}) Must(accumulator->Apply({}, {}, more));
    const IndexedSlices mean = Take(*restored, 3);
    EXPECT_THAT(mean.indices.ToDoubles(), ElementsAre(0, 1, 3, 8));
    EXPECT_EQ(mean.values.ToDoubles(), Take(*original, 3).values.ToDoubles());
  }
}

TEST_F(DurableAccumulator, ASaveHasTheGradientsBeforeItEvenIfTheyAreAddedLater) {
  // So large that the sums wait for the executor.
  const Shape shape = {kCheapWorkBytes};
  const auto accumulator = HostedDense::Create({}, 1, runtime());
  const auto apply = [&](double value) {
    Must(accumulator->Apply({}, {}, Tensor::Full(DType::kFloat32, shape, value)));
  };
  apply(1);
  apply(2);
  Pending<SavedAccumulator> saved;
  accumulator->Save(saved.Callback());
  apply(6);

  EXPECT_EQ(Take(*accumulator, 3).values<float>().back(), 3);
  EXPECT_EQ(saved.value().step, 0);
  EXPECT_EQ(saved.value().count, 2);
  EXPECT_EQ(saved.value().sum.values<float>().back(), 3);
  EXPECT_EQ(budget->usage().in_flight, saved.value().sum.byte_size());
}

TEST_F(DurableAccumulator, AClosedOneCanBeSaved) {
  const auto accumulator = HostedDense::Create({}, 1, runtime());
  Must(accumulator->Apply({}, {}, Floats({4})));
  accumulator->Close(absl::UnavailableError("shutting down"));
  EXPECT_THAT(Save(*accumulator).sum.ToDoubles(), ElementsAre(4));
}

TEST_F(DurableAccumulator, ARestoreRefusesWhatNoAccumulatorSaves) {
  const SavedAccumulator sound = {.sparse = true,
                                  .spec = {.shape = {5}},
                                  .count = 2,
                                  .sum = Floats({1, 2}),
                                  .indices = Ids({0, 4}),
                                  .row_counts = Ids({1, 2})};
  Must(HostedSparse::Restore(sound, 1, runtime()));
  const std::pair<const char*, void (*)(SavedAccumulator&)> kFaults[] = {
      {"dense", [](SavedAccumulator& s) { s.sparse = false; }},
      {"-1", [](SavedAccumulator& s) { s.count = -1; }},
      {"float32", [](SavedAccumulator& s) { s.sum = s.sum.Cast(DType::kFloat16); }},
      {"a row for each", [](SavedAccumulator& s) { s.sum = Floats({1}); }},
      {"out of range", [](SavedAccumulator& s) { s.indices = Ids({0, 5}); }},
      {"sorted", [](SavedAccumulator& s) { s.indices = Ids({4, 4}); }},
      {"counts", [](SavedAccumulator& s) { s.row_counts = Ids({1}); }},
      {"1 to 2", [](SavedAccumulator& s) { s.row_counts = Ids({0, 1}); }},
  };
  for (const auto& [words, spoil] : kFaults) {
    SavedAccumulator saved = sound;
    spoil(saved);
    EXPECT_TRUE(Fails(HostedSparse::Restore(saved, 1, runtime()),
                      absl::StatusCode::kInvalidArgument, {words}));
  }
}

}  // namespace
}  // namespace gradpool::test
