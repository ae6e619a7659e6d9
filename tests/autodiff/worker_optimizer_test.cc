// A worker's optimizer against the server's.
#include "gradpool/worker_optimizer.h"

#include <limits>

#include "gradpool/client.h"
#include "gradpool/server.h"
#include "tests/autodiff/support.h"

namespace gradpool::autodiff {
namespace {

using test::Floats;

NamedTensors SomeVariables() {
  return {{"dense", Floats({1, -2, 3})},
          {"half", Floats({0.5, 4}).Cast(DType::kBFloat16)},
          {"rows", Tensor::Of<double>({3, 2}, {1, 2, 3, 4, 5, 6})},
          {"unused", Floats({7})}};
}

NamedGradients GradientsAt(int step) {
  const auto s = static_cast<float>(step);
  return {{"dense", Floats({s, 1, -0.5})},
          {"half", Floats({1, s - 2})},
          {"rows", IndexedSlices{Ids({2, step % 2, 2}),
                                 Tensor::Of<double>({3, 2}, {1, s, -1, 2, 0.5, 0.25})}}};
}

TEST(WorkerOptimizerTest, TakesTheStepsThatAServerDoes) {
  const Schedule cosine{.warmup_steps = 2, .decay = Schedule::Decay::kCosine, .decay_steps = 6};
  const Optimizer optimizers[] = {Sgd{.lr = 0.1},
                                  Sgd{.lr = 0.1, .momentum = 0.9, .dampening = 0.5},
                                  Adam{.amsgrad = true},
                                  AdamW{.schedule = cosine},
                                  SparseAdam{},
                                  Adagrad{.rowwise = true},
                                  RmsProp{.centered = true},
                                  Ftrl{},
                                  RAdam{},
                                  NAdam{},
                                  Lion{}};
  const WorkerOptimizerOptions options{.groups = {{"fast", {{"dense"}, {{"lr", 0.3}}}}},
                                       .max_norm = 4};
  const Server server = Must(Server::Start());
  const Client client = Must(Connect(server.address()));
  for (const Optimizer& optimizer : optimizers) {
    const std::string name = "optimizer " + std::to_string(&optimizer - optimizers);
    const Model model = Must(client.OpenModel(name, {.variables = SomeVariables(),
                                                     .optimizer = optimizer,
                                                     .groups = options.groups,
                                                     .settings = {.max_norm = options.max_norm}}));
    NamedTensors variables = SomeVariables();
    WorkerOptimizer inner = Must(WorkerOptimizer::Create(variables, optimizer, options));
    for (int step = 0; step < 7; ++step) {
      if (step == 4) {
        Must(model.SetHyperparameters({{"lr", 0.05}}));
        Must(inner.SetHyperparameters({{"lr", 0.05}}));
      }
      Must(inner.Step(variables, GradientsAt(step)));
      for (const auto& [key, value] : Must(model.Step(GradientsAt(step), step)).variables) {
        EXPECT_THAT(variables.at(key).ToDoubles(),
                    testing::Pointwise(testing::DoubleNear(1e-6), value.ToDoubles()))
            << name << ", step " << step << ", " << key;
      }
    }
  }
}

TEST(WorkerOptimizerTest, UpdatesInPlaceUnlessTheElementsAreShared) {
  NamedTensors variables = {{"own", Floats({1})}, {"shared", Floats({1})}};
  const std::byte* own = variables["own"].data();
  const Tensor other_handle = variables["shared"];
  WorkerOptimizer inner = Must(WorkerOptimizer::Create(variables, Sgd{.lr = 1}));
  Must(inner.Step(variables, {{"own", Floats({3})}, {"shared", Floats({3})}}));
  EXPECT_EQ(variables["own"].data(), own);
  EXPECT_EQ(variables["shared"].item(), -2);
  EXPECT_EQ(other_handle.item(), 1);
}

TEST(WorkerOptimizerTest, KeepsSmallStepsOf16BitWeightsAndFollowsAMerge) {
  NamedTensors variables = {{"w", Floats({256, 256}).Cast(DType::kBFloat16)}};
  WorkerOptimizer inner = Must(WorkerOptimizer::Create(variables, Sgd{.lr = 1}));
  const NamedGradients small = {{"w", Floats({0.25, 0.25})}};
  for (int step = 0; step < 2; ++step) Must(inner.Step(variables, small));
  variables["w"].mutable_values<BFloat16>()[1] = BFloat16(8);
  for (int step = 0; step < 2; ++step) Must(inner.Step(variables, small));
  EXPECT_THAT(variables["w"].ToDoubles(), ElementsAre(255, 7.5));
}

TEST(WorkerOptimizerTest, TheScheduleGoesOnFromAStepThatIsSet) {
  NamedTensors variables = {{"w", Floats({0})}};
  WorkerOptimizer inner =
      Must(WorkerOptimizer::Create(variables, Sgd{.lr = 1, .schedule = {.warmup_steps = 8}}));
  Must(inner.SetStep(3));
  Must(inner.Step(variables, {{"w", Floats({1})}}));
  EXPECT_EQ(variables["w"].item(), -0.5);
  EXPECT_EQ(inner.step(), 4);
  EXPECT_TRUE(Fails(inner.SetStep(-1), kInvalid, {"-1"}));
}

TEST(WorkerOptimizerTest, ABadGradientChangesNothing) {
  NamedTensors variables = SomeVariables();
  variables["ids"] = Ids({1});
  WorkerOptimizer inner = Must(WorkerOptimizer::Create(variables, Sgd{.lr = 1}));
  variables.erase("half");
  const Tensor row = Tensor::Of<double>({1, 2}, {1, 1});
  const struct {
    const char* name;
    Gradient gradient;
    const char* message;
  } kCases[] = {
      {"wrong", Floats({1}), "there is no variable \"wrong\""},
      {"unused", Floats({1, 2}), "must be float32[1], not float32[2]"},
      {"unused", Floats({std::numeric_limits<float>::infinity()}), "NaN or infinity"},
      {"unused", Tensor::Outline(DType::kFloat32, {1}), "no elements"},
      {"half", Floats({1, 2}), "its value was not given"},
      {"ids", Ids({1}), "only floats"},
      {"rows", IndexedSlices{Ids({3}), row}, "index 3 is out of range for 3 rows"},
      {"rows", IndexedSlices{Ids({0, 1}), row}, "must be float64[2, 2]"},
      {"rows", IndexedSlices{Floats({0}), row}, "the indices must be int64[1]"},
      {"rows", IndexedSlices{Ids({0}), row, Shape{4, 2}}, "these slices are of [4, 2]"},
  };
  for (const auto& c : kCases) {
    EXPECT_TRUE(Fails(inner.Step(variables, {{"dense", Floats({1, 1, 1})}, {c.name, c.gradient}}),
                      kInvalid, {c.name, c.message}));
  }
  EXPECT_THAT(variables["dense"].ToDoubles(), ElementsAre(1, -2, 3));
  EXPECT_EQ(inner.step(), 0);
  EXPECT_TRUE(Fails(WorkerOptimizer::Create(variables, Adam{.beta1 = 1}), kInvalid, {"beta1"}));
}

}  // namespace
}  // namespace gradpool::autodiff
