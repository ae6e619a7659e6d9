#include <cmath>
#include <fstream>

#include "hwy/targets.h"
#include "nlohmann/json.hpp"
#include "tests/conformance/json_tensor.h"
#include "tests/model/learner.h"
#include "tests/tensor/old_cpu.h"

namespace gradpool::test {
namespace {

using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Pointwise;

Optimizer OptimizerFromJson(const nlohmann::json& test) {
  Optimizer optimizer = {FindOptimizer(test["optimizer"].get<std::string>())->kind};
  for (const auto& [name, value] : test["hyper"].items()) {
    if (name == "betas") {
      optimizer.hyperparameters["beta1"] = value[0];
      optimizer.hyperparameters["beta2"] = value[1];
    } else {
      optimizer.hyperparameters[name] =
          value.is_boolean() ? value.get<bool>() : value.get<double>();
    }
  }
  return optimizer;
}

void RunCase(const nlohmann::json& test) {
  SCOPED_TRACE(test["name"].get<std::string>());
  ModelSpec spec = {.optimizer = OptimizerFromJson(test)};
  if (!test["max_norm"].is_null()) spec.settings.max_norm = test["max_norm"];
  for (const auto& value : test["variables"]) {
    spec.variables.emplace(std::to_string(spec.variables.size()),
                           conformance::TensorFromJson(value));
  }
  const double tolerance = spec.variables["0"].dtype() == DType::kFloat64 ? 1e-10 : 2e-5;
  Learner learner(spec);
  for (const auto& step : test["steps"]) {
    if (step.contains("lr")) learner.Set({{"lr", step["lr"].get<double>()}});
    NamedGradients gradients;
    for (size_t i = 0; i < spec.variables.size(); ++i) {
      const auto& gradient = step["gradients"][i];
      if (!gradient.is_null())
        gradients[std::to_string(i)] = conformance::GradientFromJson(gradient);
    }
    const double norm = learner.Step(gradients).grad_norm;
    if (step.contains("total_norm")) {
      EXPECT_NEAR(norm, step["total_norm"].get<double>(), tolerance * (1 + norm));
    }
    for (size_t i = 0; i < spec.variables.size(); ++i) {
      ASSERT_EQ(conformance::Compare(learner.variable(std::to_string(i)),
                                     conformance::TensorFromJson(step["expect"][i]), tolerance),
                absl::OkStatus());
    }
  }
}

TEST(OptimizersTest, MatchPyTorchAndTensorFlowInEveryInstructionSet) {
  const auto cases = nlohmann::json::parse(std::ifstream(GRADPOOL_OPTIMIZER_CASES));
  ASSERT_FALSE(cases.empty());
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    for (const auto& test : cases) RunCase(test);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(OptimizersTest, LionFollowsItsPaperInEveryInstructionSet) {
  const Lion lion = {.lr = 0.01, .beta1 = 0.6, .beta2 = 0.8, .weight_decay = 0.3};
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    const Tensor start = Noise({37}, 0, DType::kFloat64);
    Learner learner({.variables = {{"w", start}}, .optimizer = lion});
    std::vector<double> weights = start.ToDoubles();
    std::vector<double> momenta(weights.size());
    for (int step = 0; step < 20; ++step) {
      // The first has no sign.
      const Tensor gradient =
          step == 0 ? Tensor::Full(DType::kFloat64, {37}, 0) : Noise({37}, step, DType::kFloat64);
      learner.Step({{"w", gradient}});
      for (size_t i = 0; i < weights.size(); ++i) {
        const double g = gradient.values<double>()[i];
        const double c = lion.beta1 * momenta[i] + (1 - lion.beta1) * g;
        weights[i] -= lion.lr * ((c > 0) - (c < 0) + lion.weight_decay * weights[i]);
        momenta[i] = lion.beta2 * momenta[i] + (1 - lion.beta2) * g;
      }
    }
    EXPECT_THAT(learner["w"], Pointwise(DoubleNear(1e-12), weights)) << hwy::TargetName(target);
  }
  hwy::SetSupportedTargetsForTest(0);
}

std::vector<Optimizer> EveryOptimizer() {
  return {Sgd{.lr = 0.1},
          Sgd{.lr = 0.1, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.1},
          Adam{.lr = 0.1, .schedule = {2, Schedule::Decay::kCosine, 8, 0.1}},
          AdamW{.lr = 0.1},
          SparseAdam{.lr = 0.1},
          Adagrad{.lr_decay = 0.1, .initial_accumulator_value = 0.5},
          Adagrad{.weight_decay = 0.1, .rowwise = true},
          RmsProp{.momentum = 0.5, .centered = true},
          AdamW{.lr = 0.1, .beta2 = 0.5, .amsgrad = true},
          RAdam{.lr = 0.1, .weight_decay = 0.1, .decoupled_weight_decay = true},
          NAdam{.lr = 0.1, .momentum_decay = 0.5},
          Lion{.lr = 0.1, .weight_decay = 0.1},
          Ftrl{.lr = 0.1, .lr_power = -0.7, .l1 = 0.01}};
}

TEST(OptimizersTest, ATableLearnsAsAVariableDoesWhenEveryRowIsNamed) {
  for (const Optimizer& optimizer : EveryOptimizer()) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
      SCOPED_TRACE(std::string(OptimizerName(optimizer.kind)) + " " + DTypeName(dtype));
      const Tensor ids = Ids({0, 1, 2});
      const Tensor start = Noise({3, 23}, 0, dtype);
      Learner learner({.variables = {{"w", start}},
                       .tables = {{"t", {.dim = 23, .dtype = dtype}}},
                       .optimizer = optimizer});
      Must(learner.parameters.Import("t", {ids, start}, 0));
      for (int step = 1; step <= 4; ++step) {
        const Tensor gradient = Noise({3, 23}, step, dtype);
        learner.Step({{"w", gradient}, {"t", IndexedSlices{ids, gradient}}});
      }
      EXPECT_NE(learner["w"], start.ToDoubles());
      EXPECT_EQ(learner.State().tables["t"].values.ToDoubles(), learner["w"]);
    }
  }
}

TEST(OptimizersTest, SavingAndLoadingChangesNoBit) {
  for (const Optimizer& optimizer : EveryOptimizer()) {
    for (const DType dtype : {DType::kFloat16, DType::kFloat32}) {
      SCOPED_TRACE(std::string(OptimizerName(optimizer.kind)) + " " + DTypeName(dtype));
      const Table table = {
          .dim = 5, .dtype = dtype, .admit_after = 2, .evict_after = 3, .max_rows = 6};
      const ModelSpec spec = {.variables = {{"w", Noise({4, 5}, 0, dtype)}},
                              .tables = {{"t", table}},
                              .optimizer = optimizer};
      const auto train = [&](Learner& learner, int64_t until) {
        while (learner.update.step < until) {
          const int64_t step = learner.update.step;
          const Tensor ids = Ids({step % 3, step * 5 % 7, -(step % 4), step * 3 % 11});
          Must(learner.parameters.Lookup({{"t", ids}}, {}, step));
          const Tensor gradient = Noise({4, 5}, step, dtype);
          learner.Step({{"w", gradient}, {"t", IndexedSlices{ids, gradient}}});
        }
      };
      Learner whole(spec);
      train(whole, 7);
      const ModelState halfway = whole.State();
      train(whole, 10);
      Learner resumed(spec);
      resumed.Load(halfway);
      train(resumed, 10);

      const auto contents = [](const Learner& learner) {
        ModelState state = learner.State();
        std::map<std::string, std::vector<double>> all = {{"w", learner["w"]}};
        for (auto& [name, value] : state.optimizer_state["w"]) all["w." + name] = value.ToDoubles();
        for (auto& [name, value] : state.tables["t"].state) all["t." + name] = value.ToDoubles();
        all["ids"] = state.tables["t"].ids.ToDoubles();
        all["rows"] = state.tables["t"].values.ToDoubles();
        return all;
      };
      EXPECT_EQ(contents(resumed), contents(whole));
    }
  }
}

TEST(OptimizersTest, AnOverflowingSumLeavesItsElementsAlone) {
  for (const Optimizer& optimizer : EveryOptimizer()) {
    for (const std::optional<double> max_norm : {std::optional<double>(), std::optional(1.0)}) {
      SCOPED_TRACE(OptimizerName(optimizer.kind));
      Learner learner({.variables = {{"w", Floats({1, 1})}},
                       .optimizer = optimizer,
                       .settings = {.max_norm = max_norm}});
      const Bundle huge = {"a", {{"w", Floats({3e38, 1})}}};
      EXPECT_EQ(learner.StepWith({huge, huge}).grad_norm, INFINITY);
      EXPECT_EQ(learner["w"][0], 1);
      EXPECT_EQ(learner.parameters.CheckState(learner.State()), absl::OkStatus());
    }
  }
}

TEST(OptimizersTest, AnOverflowChangesNoBitOfItsNeighboursInAnyInstructionSet) {
  constexpr int64_t kSize = 203;
  constexpr size_t kBad = 77;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (const Optimizer& optimizer : EveryOptimizer()) {
      SCOPED_TRACE(std::string(OptimizerName(optimizer.kind)) + " " + hwy::TargetName(target));
      const Tensor start = Noise({kSize}, 0);
      const auto weights_after = [&](float bad) {
        Learner learner({.variables = {{"w", start}}, .optimizer = optimizer});
        Tensor gradient = Noise({kSize}, 1);
        gradient.mutable_values<float>()[kBad] = bad;
        const Bundle push = {"a", {{"w", gradient}}};
        learner.StepWith({push, push});
        return learner["w"];
      };
      std::vector<double> expected = weights_after(1);
      expected[kBad] = start.values<float>()[kBad];
      EXPECT_EQ(weights_after(3e38), expected);
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(OptimizersTest, RowwiseAdagradKeepsTheMeanSquareOfEachRow) {
  constexpr int64_t kDim = 3001;
  Learner learner({.variables = {{"w", Tensor::Zeros(DType::kFloat32, {2, kDim})}},
                   .optimizer = Adagrad{.lr = 1, .rowwise = true}});
  learner.Step({{"w", Tensor::Full(DType::kFloat32, {2, kDim}, 3)}});
  learner.Step({{"w", IndexedSlices{Ids({1}), Tensor::Full(DType::kFloat32, {1, kDim}, 4)}}});

  EXPECT_THAT(learner.State().optimizer_state["w"]["sum"].ToDoubles(), ElementsAre(9, 25));
  EXPECT_THAT(learner.variable("w").Rows(0, 1).ToDoubles(), Each(DoubleNear(-1, 1e-6)));
  EXPECT_THAT(learner.variable("w").Rows(1, 2).ToDoubles(), Each(DoubleNear(-1.8, 1e-6)));
}

TEST(OptimizersTest, StateHasPyTorchsNamesAndMeaning) {
  Learner learner({.variables = {{"w", Floats({0})}, {"idle", Floats({0})}},
                   .optimizer = Adam{.beta1 = 0.5, .beta2 = 0.75}});
  learner.Step({{"w", Floats({4})}});
  auto state = learner.State().optimizer_state;
  learner.Step({{"w", Floats({100})}});

  EXPECT_EQ(state.size(), 1);
  EXPECT_EQ(state["w"].size(), 3);
  EXPECT_EQ(state["w"]["exp_avg"].item(), 2);
  EXPECT_EQ(state["w"]["exp_avg_sq"].item(), 4);
  EXPECT_THAT(state["w"]["step"].values<int64_t>(), ElementsAre(1));
}

TEST(OptimizersTest, MomentumThatIsSwitchedOnStartsFromTheGradientAndIsCharged) {
  Learner learner({.variables = {{"w", Floats({0})}}, .optimizer = Sgd{.lr = 1, .dampening = 0.5}});
  learner.Step({{"w", Floats({1})}});
  learner.Set({{"momentum", 0.5}});
  learner.Step({{"w", Floats({4})}});
  EXPECT_THAT(learner["w"], ElementsAre(-5));
  learner.Step({{"w", Floats({2})}});
  EXPECT_THAT(learner["w"], ElementsAre(-8));
  EXPECT_EQ(learner.budget->usage().stored, sizeof(float));
}

TEST(OptimizersTest, DecayedMomentumReachesZero) {
  Learner learner({.variables = {{"w", Floats({0})}}, .optimizer = Sgd{.momentum = 0.9}});
  learner.Step({{"w", Floats({1e-36})}});
  for (int step = 0; step < 50; ++step) learner.Step({{"w", Floats({0})}});
  EXPECT_EQ(learner.State().optimizer_state["w"]["momentum_buffer"].item(), 0);
}

TEST(OptimizersTest, GroupsTablesAndSchedulesEachSetTheRate) {
  const Table zeros = {.dim = 1, .init = Table::Init::kZeros};
  Table own = zeros;
  own.optimizer = Sgd{.lr = 100};
  Learner learner({.variables = {{"a", Floats({0})}, {"b", Floats({0})}},
                   .tables = {{"grouped", zeros}, {"own", own}},
                   .optimizer = Sgd{.lr = 1, .schedule = {.warmup_steps = 2}},
                   .groups = {{"fast", {{"b", "grouped"}, {{"lr", 10}}}}}});
  const NamedGradients ones = {{"a", Floats({1})},
                               {"b", Floats({1})},
                               {"grouped", Column({0}, {1})},
                               {"own", Column({0}, {1})}};
  learner.Step(ones);
  learner.Set({{"lr", 2}});
  learner.Set({{"lr", 200}}, "own");
  learner.Step(ones);

  ModelState state = learner.State();
  const std::vector values = {learner["a"][0], learner["b"][0],
                              state.tables["grouped"].values.item(),
                              state.tables["own"].values.item()};
  EXPECT_THAT(values, Pointwise(DoubleNear(1e-6), {-2.5, -15.0, -15.0, -300.0}));
}

TEST(FullOldCpuTest, RunsTheOptimizers) { ExpectToPassOnOldCpus("OptimizersTest.*"); }

}  // namespace
}  // namespace gradpool::test
