// What a job finds when its daemons have been stopped or killed, and started again.
#include <array>
#include <atomic>
#include <random>

#include "tests/checkpoint/daemons.h"

namespace gradpool::test {
namespace {

using DurableRestart = OnShards;
INSTANTIATE_TEST_SUITE_P(, DurableRestart, testing::Values(1, 3),
                         testing::PrintToStringParamName());

Tensor Noise(const Shape& shape, uint64_t seed, DType dtype = DType::kFloat32) {
  std::mt19937_64 random(seed);
  Tensor noise = Tensor::Uninitialized(DType::kFloat32, shape);
  for (float& value : noise.mutable_values<float>())
    value = static_cast<float>(random() % 2001) / 1000 - 1;
  return noise.Cast(dtype);
}

ModelSpec RichModel() {
  return {.variables = {{"big", Noise({100, 7}, 1)},
                        {"half", Noise({2, 150}, 2, DType::kBFloat16)},
                        {"rare", Noise({120, 2}, 3)},
                        {"seen", Tensor::Scalar<int64_t>(0)}},
          .tables = {{"t", {.dim = 3, .admit_after = 2, .evict_after = 4, .max_rows = 24}},
                     {"u",
                      {.dim = 2, .dtype = DType::kFloat16, .optimizer = Adagrad{.rowwise = true}}}},
          .optimizer = Adam{.lr = 0.1, .schedule = {3, Schedule::Decay::kCosine, 8, 0.1}},
          .groups = {{"slow", {{"half"}, {{"lr", 0.003}}}}},
          .buffers = {{"seen", BufferRule::kAssign}},
          .settings = {.quorum = 1, .max_norm = 5}};
}

void TrainRich(const Model& model, int64_t until) {
  for (int64_t step = Must(model.Pull()).step; step < until; ++step) {
    std::mt19937_64 random(step);
    std::vector<int64_t> ids(20);
    for (int64_t& id : ids) id = static_cast<int64_t>(random() % 60);
    Must(model.Lookup({{"t", Ids(ids)}}));
    const NamedGradients gradients = {
        {"big", Noise({100, 7}, random())},
        {"half", Noise({2, 150}, random(), DType::kBFloat16)},
        {"rare", IndexedSlices{Ids({step}), Noise({1, 2}, random())}},
        {"seen", Tensor::Scalar(step)},
        {"t", IndexedSlices{Ids(ids), Noise({20, 3}, random())}},
        {"u", IndexedSlices{Ids({step % 2}), Noise({1, 2}, random(), DType::kFloat16)}}};
    ASSERT_TRUE(Must(model.Step(gradients, step)).accepted);
  }
}

TEST_P(DurableRestart, FiveStepsACheckpointAKillAndFiveMoreGiveTheBitsOfTen) {
  Daemons daemons = Launch();
  const Model straight = Must(daemons.Connect("a").OpenModel("straight", RichModel()));
  TrainRich(straight, 10);
  const ModelState wanted = Must(straight.StateDict());
  const Model model = Open(daemons, "b", RichModel());
  TrainRich(model, 5);
  EXPECT_EQ(Must(model.Checkpoint()), 5);

  daemons.CrashAndRestart();
  const Model again = Open(daemons, "c", RichModel());
  EXPECT_FALSE(again.created());
  EXPECT_EQ(StepOf(again), 5);
  TrainRich(again, 10);
  EXPECT_TRUE(SameState(Must(again.StateDict()), wanted));
}

TEST_P(DurableRestart, ARateSettingsClaimsAndDeletionsSurvive) {
  Daemons daemons = Launch();
  const Client client = daemons.Connect("a");
  const Model model = Must(client.OpenModel("m", ScalarModel()));
  Must(client.OpenModel("gone", ScalarModel()));
  Must(client.Checkpoint());
  Must(client.Delete("gone"));
  Push(model, 1, 0);
  Must(model.SetHyperparameters({{"lr", 0.1}}));
  Must(model.Reconfigure([](Settings& settings) { settings.max_staleness = 7; }));
  Must(model.Claim("eval"));
  Must(model.ClaimPart("epoch", 3));
  Must(model.ClaimPart("epoch", 3, {0}));
  Must(model.Checkpoint());

  daemons.CrashAndRestart();
  Must(model.Pull());
  EXPECT_TRUE(Push(model, 1, 1));
  EXPECT_FLOAT_EQ(W(model), -1.1);
  EXPECT_EQ(Must(model.Info()).spec.settings.max_staleness, 7);
  EXPECT_EQ(Must(model.Info()).accepted, 2);
  EXPECT_FALSE(Must(model.Claim("eval")));
  const PartClaim claim = Must(Must(daemons.Connect("b").JoinModel("m")).ClaimPart("epoch", 3));
  EXPECT_EQ(claim.part, 2);
  EXPECT_EQ(claim.unfinished, 2);
  EXPECT_TRUE(Fails(client.JoinModel("gone"), kNotFound));
}

TEST_P(DurableRestart, APartThatWasFinishedAfterTheCheckpointIsGivenOutAgain) {
  Daemons daemons = Launch();
  const Model model = Open(daemons, "a", ScalarModel());
  Must(model.ClaimPart("epoch", 1));
  Must(model.Checkpoint());
  Must(model.FinishParts("epoch", 1, {0}));

  daemons.CrashAndRestart();
  EXPECT_EQ(Must(model.ClaimPart("epoch", 1)).part, 0);
  EXPECT_EQ(Must(model.ClaimPart("epoch", 1)).part, std::nullopt);
  EXPECT_EQ(Must(model.ClaimPart("epoch", 1, {0})).unfinished, 0);
}

TEST_P(DurableRestart, AccumulatorsKeepTheirStepsAndPartialSums) {
  Daemons daemons = Launch();
  const Accumulator dense = Must(daemons.Connect().OpenAccumulator("dense"));
  const SparseAccumulator sparse = Must(daemons.Connect().OpenSparseAccumulator("sparse"));
  Must(dense.SetGlobalStep(7));
  Must(dense.Apply(Floats({1, 2}), 7));
  Must(sparse.Apply(Rows({0, 1}, {2, 2}), 0));
  EXPECT_EQ(Must(daemons.Connect().Checkpoint()).steps.at("dense"), 7);

  daemons.CrashAndRestart();
  // The first gradient was computed before the restart, and so is stale.
  EXPECT_FALSE(Must(dense.Apply(Floats({100, 100}), 7)));
  EXPECT_TRUE(Must(dense.Apply(Floats({3, 6}), 7)));
  EXPECT_THAT(Must(dense.Take(2)).ToDoubles(), ElementsAre(2, 4));
  Must(Must(daemons.Connect().OpenSparseAccumulator("sparse")).Apply(Rows({0, 2}, {4, 6}), 0));
  EXPECT_THAT(Must(sparse.Take(2)).values.ToDoubles(), ElementsAre(3, 2, 6));
}

TEST_P(DurableRestart, AWorkerThatIsAheadOfTheCheckpointIsSentBackAndCarriesOn) {
  Daemons daemons = Launch();
  const Model model = Open(daemons, "a", ScalarModel());
  Push(model, 1, 0);
  Must(model.Checkpoint());
  EXPECT_EQ(Must(model.Step(ScalarGradient(1), 1)).step, 2);

  daemons.KillAll();
  auto waiting = model.StepAsync(ScalarGradient(100), 2);
  daemons.Start();
  const StepResult back = Must(waiting.get());
  EXPECT_FALSE(back.accepted);
  EXPECT_EQ(back.step, 1);
  EXPECT_EQ(W(back), -1);
  EXPECT_EQ(W(Must(model.Step(ScalarGradient(2), 1))), -3);
}

TEST_P(DurableRestart, SigtermLosesNoCompletedStepAndTheWaitersCarryOn) {
  Daemons daemons = Launch();
  const Model a = Open(daemons, "a", ScalarModel({.quorum = 2}));
  const Model b = Open(daemons, "b", ScalarModel({.quorum = 2}));
  Push(a, 1, 0);
  Push(b, 3, 0);
  auto step = a.StepAsync(ScalarGradient(100), 1);
  auto pull = b.PullAsync({.min_step = 2});
  AwaitWaiters(a, 2);

  EXPECT_EQ(daemons.Terminate(), Everywhere(0));
  daemons.Start();
  const StepResult back = Must(step.get());
  EXPECT_FALSE(back.accepted);
  EXPECT_EQ(W(back), -2);
  Must(b.Pull());
  EXPECT_TRUE(Push(a, 4, 1));
  EXPECT_TRUE(Push(b, 6, 1));
  EXPECT_EQ(W(Must(pull.get())), -7);
}

TEST_P(DurableRestart, SigtermInTheMidstOfTrainingLosesNoStepThatAWorkerSaw) {
  Daemons daemons = Launch();
  const Client client = daemons.Connect();
  const Model model = Must(client.OpenModel("m", VectorModel(1000)));
  std::atomic<int64_t> seen = 0;
  auto training = std::async(std::launch::async, [&] {
    while (const auto now =
               model.Step({{"w", Filled(1000, 1)}}, seen).value_or(StepResult()).step) {
      seen = now;
    }
  });
  WaitUntil("it trains", [&] { return seen > 20; });
  EXPECT_EQ(daemons.Terminate(), Everywhere(0));
  client.Close();
  training.get();

  daemons.Start();
  const Snapshot now = Must(Must(daemons.Connect().JoinModel("m")).Pull());
  EXPECT_GE(now.step, seen);
  EXPECT_TRUE(IsAll(now.variables.at("w"), -now.step));
}

TEST_P(DurableRestart, AWaitThatOutlastsASigtermSaysThatTheServerWasShuttingDown) {
  Daemons daemons = Launch();
  const Model model = Open(daemons, "a", ScalarModel());
  auto pull = model.PullAsync({.min_step = 1, .call = {.timeout = absl::Seconds(3)}});
  AwaitWaiters(model, 1);
  EXPECT_EQ(daemons.Terminate(), Everywhere(0));
  EXPECT_THAT(std::string(pull.get().status().message()), HasSubstr("shutting down"));
}

TEST_P(DurableRestart, AStopEndsTheWaitsAndWritesALastCheckpoint) {
  Daemons daemons = Launch();
  const Model model = Open(daemons, "a", ScalarModel());
  Push(model, 1, 0);
  std::array pulls = {model.PullAsync({.min_step = 5}), model.PullAsync({.min_step = 6})};
  AwaitWaiters(model, 2);

  Must(daemons.Connect().StopServer());
  for (auto& pull : pulls) EXPECT_TRUE(Fails(pull.get(), kUnavailable, {"shutting down"}));
  EXPECT_EQ(daemons.Wait(), Everywhere(0));
  daemons.Start();
  EXPECT_EQ(W(Open(daemons, "b", ScalarModel())), -1);
}

TEST(DurableLayout, ACheckpointOfTwoShardsRestoresOntoThreeAndThenOntoOne) {
  constexpr int64_t kIds = 100'000;
  const Scratch scratch;
  ModelSpec spec = RichModel();
  spec.tables["t"] = {.dim = 3};
  ModelState wanted;
  {
    Daemons two({scratch / "a", scratch / "b"});
    const Model model = Open(two, "a", spec);
    TrainRich(model, 3);
    Must(model.Step({{"t", IndexedSlices{Range(kIds), Noise({kIds, 3}, 1)}}}, 3));
    wanted = Must(model.StateDict());
    EXPECT_THAT(two.Terminate(), ElementsAre(0, 0));
  }
  ASSERT_EQ(wanted.tables.at("t").ids.size(), kIds);
  {
    Daemons unmerged(scratch / "a", 1);
    EXPECT_THAT(unmerged.Wait(), ElementsAre(1));
    EXPECT_THAT(unmerged.log(), HasSubstr("shard-1-of-2"));
  }
  CopyInto(scratch / "b", scratch / "a");
  for (const int shards : {3, 1}) {
    Daemons daemons(scratch / "a", shards);
    const Model model = Open(daemons, "b", spec);
    EXPECT_TRUE(SameState(Must(model.StateDict()), wanted)) << shards;
    Must(model.Checkpoint());
    if (shards > 1) continue;
    const IndexedSlices fresh = {Range(kIds + 1234).Rows(kIds, kIds + 1234), Noise({1234, 3}, 2)};
    Must(model.Step({{"t", fresh}}, Must(model.Pull()).step));
    EXPECT_EQ(Must(model.Info()).table_rows.at("t"), 101'234);
  }
}

// tests/checkpoint/data/README.md says what they hold. They are never to be made anew.
TEST_P(DurableRestart, CheckpointsOfEveryFormatStillOpen) {
  for (const char* name : {"format-1-from-1-shard", "format-1-from-2-shards",
                           "format-2-from-2-shards", "format-3-from-2-shards"}) {
    SCOPED_TRACE(name);
    CopyInto(std::string(GRADPOOL_CHECKPOINT_SAMPLES "/") + name, folder_ / name);
    const Daemons daemons(folder_ / name, GetParam());
    const Client client = daemons.Connect();
    const Model model = Must(client.JoinModel("net"));
    ModelState state = Must(model.StateDict());
    EXPECT_EQ(state.step, 2);
    EXPECT_THAT(state.variables["w"].ToDoubles(), ElementsAre(-1, -2, -3, -4));
    EXPECT_THAT(state.optimizer_state["w"]["momentum_buffer"].ToDoubles(),
                ElementsAre(1.5, 3, 4.5, 6));
    EXPECT_EQ(state.optimizer_state["w"]["step"].item(), 2);
    EXPECT_EQ(BitsOf(state.variables["half"]), BitsOf(Floats({1024}).Cast(DType::kBFloat16)));
    EXPECT_EQ(state.optimizer_state["half"]["master"].item(), 1023.5);
    EXPECT_EQ(BitsOf(state.variables["batches"]), BitsOf(Tensor::Scalar<int64_t>(2)));
    EXPECT_EQ(state.hyperparameters["slow"]["lr"], 0.125);
    TableRows& rows = state.tables["t"];
    EXPECT_THAT(rows.ids.ToDoubles(), ElementsAre(-5, 1, 2));
    EXPECT_THAT(rows.values.ToDoubles(), ElementsAre(-1, -1, 1));
    EXPECT_THAT(rows.state["sum"].ToDoubles(), ElementsAre(4, 9, 16));
    EXPECT_THAT(rows.state["sightings"].ToDoubles(), ElementsAre(7, 1, 0));
    const std::vector<double> uses = rows.state["last_used"].ToDoubles();
    EXPECT_THAT((std::vector{uses.at(0), uses.at(2), uses.at(4)}), ElementsAre(0, 0, 1));

    const ModelInfo info = Must(model.Info());
    EXPECT_EQ(info.spec.optimizer->schedule, (Schedule{.warmup_steps = 2}));
    EXPECT_EQ(info.spec.settings, (Settings{.quorum = 1, .deadline = absl::Seconds(1.5)}));
    EXPECT_EQ(info.spec.tables.at("t").seed, UINT64_MAX);
    EXPECT_EQ(info.spec.tables.at("t").evict_after, 5);
    EXPECT_EQ(info.accepted, 2);
    EXPECT_FALSE(Must(model.Claim("eval")));
    EXPECT_EQ(Must(model.ClaimPart("epoch", 3, {1})).part, 2);

    const Accumulator dense = Must(client.OpenAccumulator("dense", {.dtype = DType::kFloat16}));
    EXPECT_EQ(Must(dense.Info()).global_step, 7);
    EXPECT_THAT(Must(dense.Take(2)).ToDoubles(), ElementsAre(2, 60000));
    const IndexedSlices mean = Must(Must(client.OpenSparseAccumulator("sparse")).Take(2));
    EXPECT_THAT(mean.indices.ToDoubles(), ElementsAre(0, 1, 2));
    EXPECT_THAT(mean.values.ToDoubles(), ElementsAre(3, 2, 6));
  }
}

TEST_P(DurableRestart, ALedgerOfFormatTwoGoesOnWhereItWas) {
  CopyInto(GRADPOOL_CHECKPOINT_SAMPLES "/format-2-from-2-shards", folder_ / "sample");
  const Daemons daemons(folder_ / "sample", GetParam());
  const Model model = Must(daemons.Connect().JoinModel("counts"));
  Snapshot now = Must(model.Pull());
  const int64_t lacking = std::ranges::count(now.variables["w"].ToDoubles(), 1);
  EXPECT_GT(lacking, 0);
  EXPECT_EQ(now.news.epochs["data"],
            (EpochCount{.finished = 1, .step = 3, .unfinished = 1, .lacking = lacking}));
  EXPECT_EQ(now.news.extras["_extra_state"], (Extra{Form{"I8", {2}}, "int8", {'\0', '\xff'}}));
  EXPECT_EQ(now.news.set_at[""]["lr"], 4);
  EXPECT_EQ(model.spec().settings.start_wait, absl::Seconds(3));
  EXPECT_EQ(model.spec().exports.at("bytes"), (ExportedKey{"bytes", Form{"U8", {2}}}));

  std::vector<double> counts = now.variables["w"].ToDoubles();
  const Loader loader = Must(model.OpenLoader({.size = 5, .batch_size = 2, .seed = 7}));
  Must(loader.SetEpoch(1));
  while (const std::optional<Batch> batch = Must(loader.Next())) {
    for (const int64_t index : batch->indices) ++counts[index];
    now = Must(model.Step({}, now.step));
  }
  EXPECT_THAT(counts, testing::Each(2));
}

TEST_P(DurableRestart, ATableOfFormatThreeIsItsLayersTogether) {
  CopyInto(GRADPOOL_CHECKPOINT_SAMPLES "/format-3-from-2-shards", folder_ / "sample");
  const Daemons daemons(folder_ / "sample", GetParam());
  const Model model = Must(daemons.Connect().JoinModel("layers"));
  TableRows rows = Must(model.StateDict()).tables["t"];
  ASSERT_EQ(rows.ids.size(), 1998);
  EXPECT_THAT(rows.ids.Rows(0, 3).ToDoubles(), ElementsAre(0, 3, 4));
  EXPECT_THAT(rows.values.Rows(0, 1).ToDoubles(), testing::Each(-1));
  EXPECT_THAT(rows.values.Rows(1, 1998).ToDoubles(), testing::Each(0));
  EXPECT_THAT(rows.state["sightings"].ToDoubles(), ElementsAre(-1, 1, 0));
  EXPECT_EQ(model.spec().tables.at("t").expire_after, absl::Seconds(1e9));
}

TEST(FullDurable, AVariableOfMoreThanTwoGibibytesComesBack) {
  constexpr int64_t kSize = (int64_t{5} << 29) / sizeof(float);
  constexpr int64_t kWall = (int64_t{1} << 31) / sizeof(float);
  const Scratch folder;
  Daemons daemons(folder.path(), 1, {{"--max-memory", "12GiB"}});
  const CallOptions slowly = {.timeout = absl::Minutes(10)};
  const Model model = Must(daemons.Connect().OpenModel("m", VectorModel(kSize), {.call = slowly}));
  {
    Tensor gradient = Filled(kSize, 1);
    gradient.mutable_values<float>()[kWall - 1] = 2;
    gradient.mutable_values<float>()[kWall] = 3;
    Must(model.Push({{"w", gradient}}, 0, {.call = slowly}));
  }
  EXPECT_EQ(Must(model.Checkpoint("", slowly)), 1);

  daemons.CrashAndRestart();
  const Tensor w = Must(model.Pull({.call = slowly})).variables.at("w");
  EXPECT_THAT(w.Rows(kWall - 2, kWall + 2).ToDoubles(), ElementsAre(-1, -2, -3, -1));
  EXPECT_TRUE(IsAll(w.Rows(0, kWall - 1), -1));
  EXPECT_TRUE(IsAll(w.Rows(kWall + 1, kSize), -1));
}

}  // namespace
}  // namespace gradpool::test
