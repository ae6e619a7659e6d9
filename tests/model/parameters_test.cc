#include <algorithm>
#include <cmath>

#include "base/threads/thread_pool.h"
#include "tests/model/learner.h"

namespace gradpool::test {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::Key;
using ::testing::Pair;
using ::testing::Pointwise;
constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

ModelSpec Plain(NamedTensors variables) {
  return {.variables = std::move(variables), .optimizer = Sgd{.lr = 1}};
}

TEST(StepTest, TheMeanIsWeighted) {
  Learner learner(Plain({{"w", Floats({0})}}));
  const StepSummary summary = learner.StepWith({
      {.gradients = {{"w", Floats({1})}}, .weight = 1, .metrics = {{"loss", 2}, {"rare", 7}}},
      {.gradients = {{"w", Floats({9})}}, .weight = 0, .metrics = {{"skipped", 1}}},
      {.gradients = {{"w", Floats({4})}}, .weight = 3, .metrics = {{"loss", 6}}},
  });
  EXPECT_THAT(learner["w"], ElementsAre(-3.25));
  EXPECT_EQ(summary.weight, 4);
  EXPECT_EQ(summary.grad_norm, 3.25);
  EXPECT_THAT(summary.metrics, ElementsAre(Pair("loss", 5), Pair("rare", 7)));
}

TEST(StepTest, TheSumIsWeightedAndDiscountedButNotDivided) {
  ModelSpec spec = Plain({{"w", Floats({0})}});
  spec.reduction = Reduction::kSum;
  Learner learner(spec);
  learner.StepWith({{"a", {{"w", Floats({1})}}, 2}, {"b", {{"w", Floats({4})}}, 3, 0.5}});
  EXPECT_THAT(learner["w"], ElementsAre(-8));
}

TEST(StepTest, SlicesAndTensorsMixAndShareTheWholeWeight) {
  Learner learner(Plain({{"sparse", Floats({0, 0, 0})}, {"mixed", Floats({0, 0, 0})}}));
  const IndexedSlices slices = {Ids({1, 0, 1}), Floats({1, 2, 1})};
  learner.StepWith(
      {{"a", {{"sparse", slices}, {"mixed", slices}}},
       {"b",
        {{"sparse", IndexedSlices{Ids({0, 2}), Floats({4, 6})}}, {"mixed", Floats({4, 0, 6})}}}});
  EXPECT_THAT(learner["sparse"], ElementsAre(-3, -1, -3));
  EXPECT_THAT(learner["mixed"], ElementsAre(-3, -1, -3));
}

TEST(StepTest, AbsentIsNotZero) {
  Learner learner({.variables = {{"w", Floats({8})}},
                   .optimizer = Sgd{.lr = 1, .momentum = 0.5, .weight_decay = 0.5}});
  learner.Step({});
  learner.StepWith({{"a", {{"w", Floats({1})}}, /*weight=*/0}});
  EXPECT_THAT(learner["w"], ElementsAre(8));
  learner.Step({{"w", IndexedSlices{Ids({}), Floats({})}}});
  EXPECT_THAT(learner["w"], ElementsAre(4));
}

TEST(StepTest, UpdatesInPlaceUnlessAReaderHoldsTheVariable) {
  for (const DType dtype : {DType::kFloat16, DType::kFloat32}) {
    const Tensor ones = Tensor::Full(dtype, {2}, 1);
    for (const Gradient& gradient : {Gradient(ones), Gradient(IndexedSlices{Ids({0, 1}), ones})}) {
      Learner learner(Plain({{"w", Tensor::Zeros(dtype, {2})}}));
      const std::byte* memory = learner.variable("w").data();
      learner.Step({{"w", gradient}});
      EXPECT_EQ(learner.variable("w").data(), memory);

      const Tensor held = learner.variable("w");
      learner.StepWith({{"a", {{"w", gradient}}}, {"b", {{"w", gradient}}}});
      EXPECT_THAT(held.ToDoubles(), ElementsAre(-1, -1));
      EXPECT_THAT(learner["w"], ElementsAre(-2, -2));
      EXPECT_THAT(ones.ToDoubles(), ElementsAre(1, 1));
    }
  }
}

TEST(StepTest, AWaitingSumHoldsNoBorrowedMemory) {
  for (const bool deterministic : {false, true}) {
    ModelSpec spec = Plain({{"dense", Floats({0})}, {"sparse", Floats({0})}});
    spec.deterministic = deterministic;
    Learner learner(spec);
    const auto memory = std::make_shared<float>(1);
    BundleSum sum = learner.kind.NewSum();
    const auto borrow = [&] { return Tensor::Borrow(DType::kFloat32, {1}, memory.get(), memory); };
    sum.Add({"a", {{"dense", borrow()}, {"sparse", IndexedSlices{Ids({0}), borrow()}}}}, false);
    EXPECT_EQ(memory.use_count(), 1);
    EXPECT_GT(sum.byte_size(), 0);
  }
}

TEST(StepTest, SmallUpdatesToHalfPrecisionAddUp) {
  Learner learner(Plain({{"w", Tensor::Full(DType::kFloat16, {}, 2048)}}));
  for (int step = 0; step < 8; ++step) learner.Step({{"w", Tensor::Scalar(-0.25F)}});
  EXPECT_THAT(learner["w"], ElementsAre(2050));
  learner.Step({{"w", Tensor::Scalar(-65000.0F)}});
  EXPECT_THAT(learner["w"], ElementsAre(2050));
}

TEST(StepTest, ClipsByTheNormOfVariablesAndTablesButNotBuffers) {
  ModelSpec spec = Plain({{"w", Floats({0})}, {"mean", Floats({0})}, {"count", Ids({0})}});
  spec.tables["t"] = {.dim = 1, .init = Table::Init::kZeros};
  spec.buffers = {{"mean", BufferRule::kAverage}, {"count", BufferRule::kAssign}};
  spec.settings.max_norm = 1;
  Learner learner(spec);

  const StepSummary summary = learner.StepWith({
      {"a", {{"w", Floats({6})}, {"t", Column({5}, {8})}}, 4},
      {"b", {{"mean", Floats({10})}, {"count", Ids({7})}}, 1, /*discount=*/0.5},
      {"c", {{"mean", Floats({50})}, {"count", Ids({9})}}, 3},
  });

  EXPECT_EQ(summary.grad_norm, 5);
  EXPECT_NEAR(learner["w"][0], -0.6, 1e-6);
  EXPECT_NEAR(learner.State().tables["t"].values.item(), -0.8, 1e-6);
  EXPECT_THAT(learner["mean"], ElementsAre(40));
  EXPECT_THAT(learner["count"], ElementsAre(7));
}

TEST(StepTest, DeterministicModeIgnoresArrivalOrderAndThreads) {
  const Shape shape = {700, 211};
  const ModelSpec spec = {.variables = {{"w", Noise(shape, 0)}, {"b", Noise({3}, 1)}},
                          .optimizer = Adam{},
                          .deterministic = true,
                          .settings = {.max_norm = 1}};
  std::vector<Bundle> bundles;
  bundles.reserve(4);
  for (int i = 0; i < 3; ++i) {
    bundles.push_back({std::to_string(i), {{"w", Noise(shape, i)}, {"b", Noise({3}, i)}}, i + 0.3});
  }
  bundles.push_back({"3", {{"w", IndexedSlices{Ids({699, 9, 310}), Noise({3, 211}, 5)}}}});
  ThreadPool pool(3);
  Learner alone(spec);
  Learner threaded(spec, pool);
  const double norm = alone.StepWith(bundles).grad_norm;
  std::ranges::reverse(bundles);
  EXPECT_EQ(threaded.StepWith(bundles).grad_norm, norm);
  EXPECT_TRUE(threaded["w"] == alone["w"]);
}

TEST(StepTest, DensifiedRowsMayStraddleBlocks) {
  const Shape shape = {30, 5000};
  const Tensor rows = Noise({2, 5000}, 1);
  Tensor dense = Tensor::Zeros(DType::kFloat32, shape);
  std::copy_n(rows.data(), rows.byte_size(), dense.Rows(13, 15).mutable_data());
  Learner learner(
      {.variables = {{"a", Noise(shape, 0)}, {"b", Noise(shape, 0)}}, .optimizer = AdamW{}});
  learner.Step({{"a", dense}, {"b", IndexedSlices{Ids({13, 14}), rows}}});
  EXPECT_TRUE(learner["a"] == learner["b"]);
}

TEST(BundleTest, RefusesBadPushesByName) {
  ModelSpec spec =
      Plain({{"w", Floats({0, 0})}, {"mean", Floats({0})}, {"s", Tensor::Scalar(0.F)}});
  spec.tables["t"].dim = 1;
  spec.buffers["mean"] = BufferRule::kAverage;
  const Learner learner(spec);
  const IndexedSlices one = {Ids({0}), Floats({1})};
  const std::pair<Bundle, const char*> kCases[] = {
      {{.weight = -1}, "weight is -1"},
      {{.weight = NAN}, "weight is nan"},
      {{.weight = 1e300}, "weight is 1e+300"},
      {{.metrics = {{"loss", NAN}}}, "metric \"loss\""},
      {{"a", {{"x", Floats({1})}}}, "no variable or table \"x\""},
      {{"a", {{"w", Tensor::Vector<double>({1, 2})}}}, "\"w\": its gradient is float64"},
      {{"a", {{"w", Floats({1})}}}, "shape [1], and must have shape [2]"},
      {{"a", {{"w", Floats({1, NAN})}}}, "variable \"w\": there is NaN"},
      {{"a", {{"w", IndexedSlices{Ids({2}), Floats({1})}}}}, "index 2 is out of range for 2"},
      {{"a", {{"w", IndexedSlices{Ids({0}), Floats({1}), Shape{3}}}}}, "dense_shape [3]"},
      {{"a", {{"mean", one}}}, "it is a buffer"},
      {{"a", {{"s", one}}}, "it is a scalar"},
      {{"a", {{"t", Floats({1})}}}, "table \"t\": its gradient must be slices"},
      {{"a", {{"t", one}}}, "must have shape [1, 1]"},
      {{"a", {{"t", Column({-1}, {INFINITY})}}}, "table \"t\": there is NaN or infinity"},
  };
  for (auto [bundle, message] : kCases) {
    absl::Status status = learner.kind.CheckType(bundle);
    if (status.ok()) status = learner.kind.Validate(bundle).status();
    EXPECT_TRUE(Fails(status, kInvalid, {message}));
  }
  const IndexedSlices outline = {Tensor::Outline(DType::kInt64, {1}),
                                 Tensor::Outline(DType::kFloat32, {1})};
  Bundle preview = {"a", {{"w", outline}}};
  EXPECT_TRUE(learner.kind.Validate(preview).ok());
}

TEST(CallersOptimizerTest, GetsItsShareAndAssignAppliesTheRest) {
  const Table zeros = {.dim = 1, .init = Table::Init::kZeros};
  ModelSpec spec = {.variables = {{"w", Floats({0, 0})}, {"e", Floats({0, 0})}, {"m", Floats({0})}},
                    .tables = {{"callers", zeros}, {"servers", zeros}},
                    .buffers = {{"m", BufferRule::kAverage}},
                    .settings = {.max_norm = 2}};
  spec.tables["servers"].optimizer = Sgd{.lr = 1};
  Learner learner(spec);
  const NamedGradients gradients = {{"w", Floats({2, 0})},
                                    {"e", IndexedSlices{Ids({1}), Floats({2})}},
                                    {"m", Floats({5})},
                                    {"callers", Column({-4}, {2})},
                                    {"servers", Column({3}, {2})}};

  StepGradient taken = learner.parameters.Reduce(
      *learner.parameters.BeginEnding(learner.Sum({{"a", gradients}}), learner.update));

  EXPECT_EQ(taken.grad_norm, 4);
  ASSERT_THAT(taken.gradients, ElementsAre(Key("callers"), Key("e"), Key("w")));
  EXPECT_THAT(std::get<Tensor>(taken.gradients["w"]).ToDoubles(),
              Pointwise(DoubleNear(1e-6), {1.0, 0.0}));
  EXPECT_EQ(std::get<IndexedSlices>(taken.gradients["e"]).dense_shape, Shape{2});
  EXPECT_EQ(std::get<IndexedSlices>(taken.gradients["callers"]).indices.item(), -4);
  EXPECT_THAT(learner["m"], ElementsAre(0));
  EXPECT_EQ(learner.parameters.TableSizes()["servers"], 0);

  learner.parameters.Assign({{"w", Floats({7, 8})}});
  learner.parameters.Assign({});

  EXPECT_THAT(learner["w"], ElementsAre(7, 8));
  EXPECT_THAT(learner["m"], ElementsAre(5));
  EXPECT_NEAR(learner.State().tables["servers"].values.item(), -1, 1e-6);
}

TEST(StateTest, RefusesWhatDoesNotFit) {
  Learner learner({.variables = {{"w", Floats({0})}}, .optimizer = Adam{}});
  const auto with = [](const char* name, const Tensor& value) {
    return ModelState{.variables = {{"w", Floats({0})}},
                      .optimizer_state = {{"w", {{name, value}}}}};
  };
  const std::pair<ModelState, const char*> kCases[] = {
      {{}, "lacks \"w\""},
      {{.step = -1}, "step is -1"},
      {{.variables = {{"w", Floats({1, 2})}}}, "must be float32[1], not float32[2]"},
      {{.variables = {{"w", Floats({NAN})}}}, "variable \"w\": there is NaN"},
      {{.variables = {{"w", Floats({0})}}, .tables = {{"t", {}}}}, "no table \"t\""},
      {with("sum", Floats({0})), "no state \"sum\""},
      {with("exp_avg", Ids({0})), "not int64[1]"},
      {with("exp_avg", Floats({INFINITY})), "infinity in state \"exp_avg\""},
      {with("exp_avg_sq", Floats({-1})), "negative"},
      {with("step", Tensor::Scalar(1.5)), "whole number"},
  };
  for (const auto& [state, message] : kCases) {
    EXPECT_TRUE(Fails(learner.parameters.Prepare(state), kInvalid, {message}));
  }
}

TEST(StateTest, AnEditedWeightOutranksItsOldMaster) {
  Learner learner(Plain({{"w", Tensor::Full(DType::kFloat16, {2}, 2048)}}));
  learner.Step({{"w", Floats({-0.75, -0.75})}});
  ModelState state = learner.State();
  state.variables["w"] = Floats({2048, 5}).Cast(DType::kFloat16);
  learner.Load(state);
  learner.Step({{"w", Floats({-0.75, -0.75})}});
  EXPECT_THAT(learner["w"], ElementsAre(2050, 5.75));
}

TEST(FootprintTest, CountsWeightsStateAndTheSum) {
  ModelSpec spec = {.variables = {{"w", Tensor::Outline(DType::kFloat16, {10})}},
                    .optimizer = Adam{}};
  constexpr uint64_t kForW = Parameters::kBookkeepingBytes + Parameters::kCopiesOfName;
  EXPECT_EQ(Parameters::FootprintOf(spec).stored - kForW, 10 * (2 + 4 + 8 + 4));
  EXPECT_EQ(Parameters::FootprintOf(spec).push, 20);
  spec.deterministic = true;
  spec.settings.quorum = 5;
  EXPECT_EQ(Parameters::FootprintOf(spec).stored - kForW, 10 * (2 + 4 + 8) + 5 * 20);
  spec.settings.quorum = INT64_MAX;
  EXPECT_GE(Parameters::FootprintOf(spec).stored, uint64_t{1} << 60);
}

}  // namespace
}  // namespace gradpool::test
