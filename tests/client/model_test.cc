// What a step computes, and a model's other calls.
#include <cmath>

#include "tests/client/helpers.h"

namespace gradpool::test {
namespace {

using testing::DoubleNear;
using testing::Key;
using testing::Pair;

class ModelTest : public testing::Test {
 protected:
  // Step 0 of a job in which two workers push these to the table "t", or to "w".
  Model AfterTwoPushes(ModelSpec spec, const NamedGradients& first, const NamedGradients& second) {
    spec.settings.quorum = 2;
    Must(Open(server, "a", spec).Push(first, 0));
    const Model model = Open(server, "b", spec);
    Must(model.Step(second, 0));
    return model;
  }

  LocalServer server;
};

TEST_F(ModelTest, OneWorkerTrainsAsAPlainLoopDoes) {
  const Model model =
      Open(server, "a", {.variables = {{"w", Tensor::Scalar(8.F)}}, .optimizer = Sgd{.lr = 0.5}});
  Snapshot now = Must(model.Pull());
  for (const double expected : {4, 2, 1}) {
    now = Must(model.Step({{"w", now.variables.at("w")}}, now.step));
    EXPECT_EQ(W(now), expected);
  }
}

TEST_F(ModelTest, TheMeanAndTheMetricsAreWeighted) {
  const ModelSpec spec = ScalarModel({.quorum = 2});
  const Model a = Open(server, "a", spec);
  Must(a.Push(ScalarGradient(1), 0, {.weight = 1, .metrics = {{"loss", 8}, {"mine", 5}}}));

  const StepResult result = Must(
      Open(server, "b", spec).Step(ScalarGradient(4), 0, {.weight = 3, .metrics = {{"loss", 4}}}));

  EXPECT_EQ(W(result), -3.25);
  EXPECT_EQ(result.count, 2);
  EXPECT_EQ(result.weight, 4);
  EXPECT_EQ(result.grad_norm, 3.25);
  EXPECT_THAT(result.metrics, ElementsAre(Pair("loss", 5), Pair("mine", 5)));
}

TEST_F(ModelTest, AWholeWeightOfZeroChangesNothing) {
  const Model model = Open(server, "a", ScalarModel());
  EXPECT_TRUE(Push(model, 5, 0, /*weight=*/0));
  EXPECT_EQ(StepOf(model), 1);
  EXPECT_EQ(W(model), 0);
}

TEST_F(ModelTest, HalfPrecisionIsSummedInSingle) {
  const Tensor zeros = Tensor::Zeros(DType::kFloat16, {2});
  const ModelSpec spec = {
      .variables = {{"w", zeros}}, .optimizer = Sgd{.lr = 1}, .settings = {.quorum = 4}};
  const Tensor gradient = Floats({-60000, -std::ldexp(1.F, -24)}).Cast(DType::kFloat16);
  for (const char* name : {"a", "b", "c", "d"}) {
    Must(Open(server, name, spec).Push({{"w", gradient}}, 0));
  }
  EXPECT_THAT(Must(Open(server, "", spec).Pull()).variables.at("w").ToDoubles(),
              ElementsAre(60000, std::ldexp(1.0, -24)));
}

TEST_F(ModelTest, TheSparseMeanDividesByTheWholeWeight) {
  const Model model =
      AfterTwoPushes(TableModel(1), {{"t", Rows({0, 1}, {2, 2})}}, {{"t", Rows({0, 2}, {4, 6})}});
  EXPECT_THAT(RowsOf(model, {0, 1, 2}), ElementsAre(-3, -1, -3));
}

TEST_F(ModelTest, TheSparseSumDoesNotDivide) {
  ModelSpec spec = TableModel(1);
  spec.reduction = Reduction::kSum;
  const Model model =
      AfterTwoPushes(spec, {{"t", Rows({0, 1}, {2, 2})}}, {{"t", Rows({0, 2}, {4, 6})}});
  EXPECT_THAT(RowsOf(model, {0, 1, 2}), ElementsAre(-6, -2, -6));
}

TEST_F(ModelTest, EmptySlicesCountAndReuseNoOldGradient) {
  ModelSpec spec = TableModel(1, {.quorum = 2});
  spec.reduction = Reduction::kSum;
  const NamedGradients none = {{"t", Rows({}, {})}};
  const Model b = AfterTwoPushes(spec, none, {{"t", Rows({3}, {4})}});
  EXPECT_THAT(RowsOf(b, {2, 3}), ElementsAre(0, -4));

  Must(Open(server, "c", spec).Push(none, 1));
  EXPECT_EQ(Must(b.Step(none, 1)).step, 2);
  EXPECT_THAT(RowsOf(b, {2, 3}), ElementsAre(0, -4));
}

TEST_F(ModelTest, AVariableTakesTensorsAndSlicesInOneStep) {
  const IndexedSlices slices = {Ids({2, 2}), Floats({1, 3})};
  const Model model = AfterTwoPushes(VectorModel(3), {{"w", Filled(3, 2)}}, {{"w", slices}});
  EXPECT_THAT(Must(model.Pull()).variables.at("w").ToDoubles(), ElementsAre(-1, -1, -3));
}

TEST_F(ModelTest, MaxNormClipsTheStep) {
  const Model model = Open(server, "a", VectorModel(2, {.max_norm = 1}));
  const StepResult result = Must(model.Step({{"w", Floats({3, 4})}}, 0));
  EXPECT_EQ(result.grad_norm, 5);
  EXPECT_THAT(result.variables.at("w").ToDoubles(),
              ElementsAre(DoubleNear(-0.6, 1e-6), DoubleNear(-0.8, 1e-6)));
}

TEST_F(ModelTest, ANewLearningRateReachesTheServer) {
  const Model model = Open(server, "a", ScalarModel());
  Push(model, 1, 0);

  Must(model.SetHyperparameters({{"lr", 0.1}}));
  Push(model, 1, 1);

  EXPECT_FLOAT_EQ(W(model), -1.1);
  EXPECT_EQ(Must(model.Info()).spec.optimizer->hyperparameters.at("lr"), 0.1);
}

TEST_F(ModelTest, AStepUsesTheHyperparametersOfItsFirstPush) {
  const ModelSpec spec = ScalarModel({.quorum = 2});
  for (const double lr : {0.5, 100.0}) {
    Must(Open(server, "", spec)
             .Push(ScalarGradient(1), 0, {.hyperparameters = {{"", {{"lr", lr}}}}}));
  }
  EXPECT_EQ(W(Open(server, "", spec)), -0.5);
}

TEST_F(ModelTest, AGroupHasItsOwnHyperparameters) {
  ModelSpec spec = ScalarModel();
  spec.variables["bias"] = Tensor::Scalar(0.F);
  spec.groups["biases"] = {.variables = {"bias"}};
  const Model model = Open(server, "a", spec);

  Must(model.SetHyperparameters({{"lr", 3}}, "biases"));
  EXPECT_TRUE(Fails(model.SetHyperparameters({{"lr", -1}}), kInvalidArgument, {"lr is -1"}));
  EXPECT_TRUE(Fails(model.SetHyperparameters({{"rate", 1}}), kInvalidArgument, {"\"rate\"", "lr"}));
  EXPECT_TRUE(Fails(model.SetHyperparameters({{"lr", 1}}, "x"), kInvalidArgument, {"\"biases\""}));

  const Tensor one = Tensor::Scalar(1.F);
  const StepResult result = Must(model.Step({{"w", one}, {"bias", one}}, 0));
  EXPECT_EQ(W(result), -1);
  EXPECT_EQ(result.variables.at("bias").item(), -3);
}

TEST_F(ModelTest, PullCanPickVariablesAndWaitForAStep) {
  ModelSpec spec = ScalarModel();
  spec.variables["other"] = Filled(3, 0);
  const Model model = Open(server, "a", spec);
  auto pull = model.PullAsync({.names = std::vector<std::string>{"w"}, .min_step = 2});
  AwaitWaiters(model, 1);

  Push(model, 1, 0);
  Push(model, 1, 1);

  const Snapshot now = Must(pull.get());
  EXPECT_THAT(now.variables, ElementsAre(Key("w")));
  EXPECT_EQ(W(now), -2);
  EXPECT_TRUE(Fails(model.Pull({.names = std::vector<std::string>{"x"}}), kInvalidArgument,
                    {"\"x\"", "\"other\""}));
}

TEST_F(ModelTest, CallersOwnTheTensorsThatTheyPassAndGet) {
  ModelSpec spec = VectorModel(kChunkedSize);
  const Model model = Open(server, "a", spec);
  Tensor pulled = Must(model.Pull()).variables.at("w");
  spec.variables.at("w").mutable_values<float>()[0] = 7;
  pulled.mutable_values<float>()[1] = 7;
  const Tensor before = Must(model.Pull()).variables.at("w");
  const Tensor gradient = Filled(kChunkedSize, 1);

  EXPECT_TRUE(IsAll(Must(model.Step({{"w", gradient}}, 0)).variables.at("w"), -1));
  EXPECT_TRUE(IsAll(before, 0));
  EXPECT_TRUE(IsAll(gradient, 1));
}

TEST_F(ModelTest, ALoadedStateGoesOnAsTheOriginalDoes) {
  const Schedule cosine = {.decay = Schedule::Decay::kCosine, .decay_steps = 10};
  ModelSpec spec = TableModel(1);
  spec.variables["w"] = Floats({1, 2});
  spec.optimizer = Adam{.lr = 0.1, .schedule = cosine};
  const auto train_five_steps = [](const Model& model) {
    for (int i = 0; i < 5; ++i) {
      const Snapshot now = Must(model.Pull());
      Must(model.Step({{"w", now.variables.at("w")}, {"t", Rows({i % 2}, {i + 1.F})}}, now.step));
    }
  };
  const Model original = Open(server, "a", spec);
  Must(original.SetHyperparameters({{"beta1", 0.5}}));
  train_five_steps(original);
  const LocalServer elsewhere;
  const Model copy = Open(elsewhere, "b", spec);

  Must(copy.LoadStateDict(Must(original.StateDict())));
  train_five_steps(original);
  train_five_steps(copy);

  EXPECT_EQ(StepOf(copy), 10);
  EXPECT_TRUE(
      SameBits(Must(copy.Pull()).variables.at("w"), Must(original.Pull()).variables.at("w")));
  EXPECT_EQ(RowsOf(copy, {0, 1}), RowsOf(original, {0, 1}));
}

TEST_F(ModelTest, AStateThatDoesNotFitIsRefused) {
  const Model model = Open(server, "a", ScalarModel());
  const NamedTensors fitting = {{"w", Tensor::Scalar(5.F)}};

  EXPECT_TRUE(Fails(model.LoadStateDict({}), kInvalidArgument, {"lacks \"w\""}));
  EXPECT_TRUE(Fails(model.LoadStateDict({.variables = {{"w", Filled(2, 0)}}}), kInvalidArgument,
                    {"\"w\"", "[2]"}));
  EXPECT_TRUE(
      Fails(model.LoadStateDict({.step = -1, .variables = fitting}), kInvalidArgument, {"-1"}));
  EXPECT_TRUE(
      Fails(model.LoadStateDict({.variables = fitting, .hyperparameters = {{"", {{"lr", -1}}}}}),
            kInvalidArgument, {"lr is -1"}));

  EXPECT_TRUE(Push(model, 1, 0));
  EXPECT_EQ(W(model), -1);
}

TEST_F(ModelTest, TakeAndAssignAreForAModelWithNoOptimizer) {
  const Model model = Open(server, "a", ScalarModel());
  EXPECT_TRUE(Fails(model.Take(), kFailedPrecondition, {"SGD"}));
  EXPECT_TRUE(Fails(model.Assign({}), kFailedPrecondition, {"load_state_dict"}));
}

TEST_F(ModelTest, OfTwoWhoTookAGradientOnlyOneAssigns) {
  const ModelSpec spec = {.variables = ScalarModel().variables};
  const Model first = Open(server, "a", spec);
  const Model second = Open(server, "b", spec);
  auto taken = first.TakeAsync();
  Push(first, 3, 0);
  EXPECT_EQ(std::get<Tensor>(Must(taken.get()).gradients.at("w")).item(), 3);
  EXPECT_EQ(std::get<Tensor>(Must(second.Take()).gradients.at("w")).item(), 3);
  EXPECT_TRUE(Fails(first.Assign({{"w", Filled(2, 0)}}), kInvalidArgument, {"\"w\"", "[2]"}));

  EXPECT_EQ(Must(first.Assign({{"w", Tensor::Scalar(1.F)}})), 1);

  EXPECT_TRUE(Fails(second.Assign({{"w", Tensor::Scalar(2.F)}}), kFailedPrecondition, {"step 0"}));
  EXPECT_TRUE(
      Fails(first.Assign({{"w", Tensor::Scalar(2.F)}}), kFailedPrecondition, {"take again"}));
  EXPECT_EQ(W(second), 1);
}

TEST_F(ModelTest, AGradientTakenBeforeALoadCannotBeAssignedAfterIt) {
  const ModelSpec spec = {.variables = ScalarModel().variables};
  const Model worker = Open(server, "a", spec);
  const Model optimizer = Open(server, "b", spec);
  const ModelState start = Must(worker.StateDict());
  Push(worker, 1, 0);
  Must(optimizer.Take());
  Must(worker.LoadStateDict(start));
  Push(worker, 7, Must(worker.Pull()).step);

  EXPECT_TRUE(Fails(optimizer.Assign({{"w", Tensor::Scalar(-1.F)}}), kFailedPrecondition));

  EXPECT_EQ(std::get<Tensor>(Must(optimizer.Take()).gradients.at("w")).item(), 7);
}

TEST_F(ModelTest, ALookupHasARowForEachIdInOrder) {
  const Model model = Open(server, "a", TableModel(1));
  Must(model.ImportRows("t", {Ids({INT64_MIN, 5}), Rows({0, 0}, {1, 2}).values}));

  const Tensor ids = Ids({5, 9, INT64_MIN, 5}).Reshape({2, 2});
  const Tensor rows = Must(model.LookupAsync({{"t", ids}}, {.create = false}).get()).rows.at("t");

  EXPECT_EQ(rows.shape(), Shape({2, 2, 1}));
  EXPECT_THAT(rows.ToDoubles(), ElementsAre(2, 0, 1, 2));
  EXPECT_EQ(Must(model.Info()).table_rows.at("t"), 2);
  Must(model.Lookup({{"t", ids}}));
  EXPECT_THAT(Must(model.ExportRows("t")).ids.values<int64_t>(), ElementsAre(INT64_MIN, 5, 9));
}

TEST_F(ModelTest, RefusesTableCallsThatDoNotFit) {
  const Model model = Open(server, "a", TableModel(2));

  EXPECT_TRUE(Fails(model.Lookup({{"t", Ids({1})}, {"x", Ids({1})}}), kInvalidArgument,
                    {"\"x\"", "\"t\""}));
  EXPECT_TRUE(Fails(model.Lookup({{"t", Floats({1})}}), kInvalidArgument, {"int64", "float32"}));
  EXPECT_TRUE(Fails(model.Push({{"t", Filled(2, 1)}}, 0), kInvalidArgument, {"slices"}));
  EXPECT_TRUE(Fails(model.ImportRows("t", {Ids({1}), Rows({1}, {1}).values}), kInvalidArgument,
                    {"[1, 1]", "[1, 2]"}));
  EXPECT_TRUE(Fails(model.ExportRows("x"), kInvalidArgument, {"\"x\""}));
  EXPECT_TRUE(Fails(model.ExportRows("t", {.part = 2, .parts = 2}), kInvalidArgument, {"2 of 2"}));
  EXPECT_EQ(Must(model.Info()).table_rows.at("t"), 0);
}

TEST_F(ModelTest, SparseAdamTouchesOnlyTheRowsThatAreNamed) {
  constexpr int64_t kRows = 10'000;
  ModelSpec spec = TableModel(1);
  spec.optimizer = SparseAdam{.lr = 0.5};
  const Model model = Open(server, "a", spec);
  Must(model.ImportRows("t", {Range(kRows), Filled(kRows, 1).Reshape({kRows, 1})}));

  Must(model.Step({{"t", Rows({7}, {3})}}, 0));
  Must(model.Step({{"t", Rows({}, {})}}, 1));

  // Adam's first step is the learning rate, whatever the gradient.
  const TableRows rows = Must(model.ExportRows("t", {.with_state = true}));
  EXPECT_NEAR(rows.values.Rows(7, 8).item(), 0.5, 1e-6);
  EXPECT_NEAR(rows.state.at("exp_avg").Rows(7, 8).item(), 0.3, 1e-6);
  EXPECT_TRUE(IsAll(rows.values.Rows(0, 7), 1));
  EXPECT_TRUE(IsAll(rows.values.Rows(8, kRows), 1));
}

TEST_F(ModelTest, OneCallerWinsEachClaim) {
  std::vector<int> won(8);
  InParallel(8, [&](int i) { won[i] = Must(Open(server, "", ScalarModel()).Claim("eval-3000")); });

  EXPECT_EQ(std::ranges::count(won, 1), 1);
  const Model model = Open(server, "", ScalarModel());
  EXPECT_TRUE(Must(model.Claim("eval-4000")));
  EXPECT_TRUE(Fails(model.Claim(""), kInvalidArgument, {"key"}));
}

TEST_F(ModelTest, PartsAreSharedOutUntilAllAreFinished) {
  const Model a = Open(server, "a", ScalarModel());
  const Model b = Open(server, "b", ScalarModel());
  EXPECT_EQ(Must(a.ClaimPart("files", 2)).part, 0);
  EXPECT_TRUE(Fails(b.ClaimPart("files", 3), kInvalidArgument, {"2 parts", "3"}));
  EXPECT_TRUE(Fails(b.FinishParts("files", 2, {1}), kInvalidArgument, {"never given out"}));
  EXPECT_EQ(Must(b.ClaimPart("files", 2)).part, 1);

  const PartClaim none = Must(a.ClaimPart("files", 2, /*finished=*/{0}));
  EXPECT_EQ(none.part, std::nullopt);
  EXPECT_EQ(none.unfinished, 1);
  Must(b.FinishParts("files", 2, {1}));
  EXPECT_EQ(Must(a.ClaimPart("files", 2)).unfinished, 0);
}

}  // namespace
}  // namespace gradpool::test
