// A cluster is one server to its clients: the same results, the same errors, and an even load.
#include <cmath>
#include <random>

#include "absl/strings/str_format.h"
#include "tests/client/helpers.h"
#include "tests/support/proxy.h"

namespace gradpool::test {
namespace {

class Dice {
 public:
  Tensor Values(Shape shape, DType dtype = DType::kFloat32) {
    Tensor tensor = Tensor::Uninitialized(DType::kFloat32, std::move(shape));
    for (float& value : tensor.mutable_values<float>())
      value = static_cast<float>(random_() % 2001) / 1000 - 1;
    return tensor.Cast(dtype);
  }

  Tensor Indices(int64_t count, int64_t below) {
    std::vector<int64_t> indices(count);
    for (int64_t& index : indices) index = static_cast<int64_t>(random_() % below);
    return Ids(indices);
  }

 private:
  std::mt19937 random_;
};

// Variables that are cut by rows, cut within rows, and dealt out whole.
ModelSpec MixedModel(const std::optional<Optimizer>& optimizer) {
  Dice dice;
  return {.variables = {{"tall", dice.Values({200, 3})},
                        {"wide", dice.Values({2, 5, 70})},
                        {"half", dice.Values({101}, DType::kBFloat16)},
                        {"pair", dice.Values({2})},
                        {"scalar", dice.Values({})},
                        {"empty", dice.Values({0, 4})},
                        {"mean", dice.Values({90})},
                        {"seen", dice.Indices(50, 9)}},
          .tables = {{"t", {.dim = 4, .admit_after = 2, .evict_after = 3}},
                     {"own", {.dim = 2, .optimizer = Adagrad{.rowwise = true}}}},
          .optimizer = optimizer,
          .buffers = {{"mean", BufferRule::kAverage}, {"seen", BufferRule::kAssign}},
          .settings = {.quorum = 2}};
}

NamedGradients MixedGradients(int step, Dice& dice) {
  NamedGradients gradients = {{"half", dice.Values({101}, DType::kBFloat16)},
                              {"scalar", dice.Values({})},
                              {"mean", dice.Values({90})},
                              {"seen", dice.Indices(50, 9)},
                              {"t", IndexedSlices{dice.Indices(30, 60), dice.Values({30, 4})}},
                              {"own", IndexedSlices{dice.Indices(1, 9), dice.Values({1, 2})}}};
  if (step % 3 == 0)
    gradients.insert({{"tall", dice.Values({200, 3})}, {"wide", dice.Values({2, 5, 70})}});
  if (step % 3 == 1) {
    gradients.insert({{"tall", IndexedSlices{dice.Indices(2, 200), dice.Values({2, 3})}},
                      {"wide", IndexedSlices{dice.Indices(1, 2), dice.Values({1, 5, 70})}},
                      {"pair", dice.Values({2})}});
  }
  return gradients;
}

// All that a job has been shown, by name.
class Transcript {
 public:
  void Add(const std::string& name, const Tensor& tensor) { seen_.emplace_back(name, tensor); }
  void Add(const std::string& name, const IndexedSlices& slices) {
    Add(name + " indices", slices.indices);
    Add(name + " values", slices.values);
    Add(name + " dense shape",
        Ids(slices.dense_shape
                ? std::vector<int64_t>(slices.dense_shape->begin(), slices.dense_shape->end())
                : std::vector<int64_t>()));
  }
  void Add(const std::string& name, const Gradient& gradient) {
    std::visit([&](const auto& value) { Add(name, value); }, gradient);
  }
  void Add(const std::string& name, TableRows rows) {
    // A row's place in the order of use counts only the rows of its own shard.
    if (const auto uses = rows.state.find("last_used"); uses != rows.state.end()) {
      for (int64_t row = 0; row < rows.ids.size(); ++row)
        uses->second.mutable_values<int64_t>()[2 * row + 1] = 0;
    }
    Add(name, IndexedSlices{rows.ids, rows.values});
    Add(name, rows.state);
  }
  template <typename T>
  void Add(const std::string& name, const std::map<std::string, T>& values) {
    for (const auto& [key, value] : values) Add(absl::StrFormat("%s %s", name, key), value);
  }
  void AddNorm(double norm) { norms_.push_back(norm); }

  void ExpectSame(const Transcript& other, double tolerance) const {
    ASSERT_EQ(seen_.size(), other.seen_.size());
    for (size_t i = 0; i < seen_.size(); ++i) {
      const auto& [name, tensor] = seen_[i];
      ASSERT_EQ(name + Describe(tensor), other.seen_[i].first + Describe(other.seen_[i].second));
      ASSERT_THAT(tensor.ToDoubles(), testing::Pointwise(testing::DoubleNear(tolerance),
                                                         other.seen_[i].second.ToDoubles()))
          << name;
    }
    EXPECT_THAT(norms_, testing::Pointwise(testing::DoubleNear(1e-4), other.norms_));
  }

 private:
  std::vector<std::pair<std::string, Tensor>> seen_;
  std::vector<double> norms_;
};

Transcript Train(const ModelSpec& spec, int shards) {
  const LocalServer server({}, shards);
  const Model a = Open(server, "a", spec);
  const Model b = Must(ConnectAs(server.address(shards - 1), "b").JoinModel("m"));
  Transcript seen;
  Dice dice;
  for (int step = 0; step < 8; ++step) {
    seen.Add("lookup", Must(a.Lookup({{"t", dice.Indices(40, 60).Reshape({5, 8})}})).rows);
    Must(a.Push(MixedGradients(step, dice), step, {.weight = 3}));
    Must(b.Push(MixedGradients(step + step / 4, dice), step));
    if (!spec.optimizer) {
      seen.Add("taken", Must(a.Take()).gradients);
      Must(a.Assign({{"wide", dice.Values({2, 5, 70})}, {"scalar", dice.Values({})}}));
    }
    const Snapshot now = Must(b.Pull({.min_step = step + 1}));
    seen.Add("pulled", now.variables);
    seen.AddNorm(now.grad_norm);
    if (step != 4) continue;
    Must(a.LoadStateDict(Must(b.StateDict())));
    Must(a.ImportRows("t", {Ids({-5, 1 << 30, 7}), dice.Values({3, 4})}));
    for (const Model& model : {a, b})
      seen.Add("named", Must(model.Pull({.names = {{"wide"}}})).variables);
  }
  const ModelState state = Must(a.StateDict());
  seen.Add("optimizer", state.optimizer_state);
  seen.Add("table", state.tables);
  seen.Add("export", Must(a.ExportRows("t", {.with_state = true, .part = 1, .parts = 2})));
  EXPECT_EQ(Must(a.Info()).table_rows.at("t"), state.tables.at("t").ids.size());
  return seen;
}

TEST(ShardsTest, EveryOptimizerGivesTheBitsOfOneServer) {
  for (const std::optional<Optimizer>& optimizer : std::vector<std::optional<Optimizer>>{
           Sgd{.lr = 0.1, .momentum = 0.9, .dampening = 0.5}, AdamW{.lr = 0.1}, Adagrad{.lr = 0.1},
           Adagrad{.lr = 0.1, .rowwise = true}, RmsProp{.momentum = 0.5}, NAdam{}, Ftrl{.lr = 0.1},
           std::nullopt}) {
    SCOPED_TRACE(optimizer ? static_cast<int>(optimizer->kind) : 0);
    Train(MixedModel(optimizer), 3).ExpectSame(Train(MixedModel(optimizer), 1), 0);
  }
}

TEST(ShardsTest, ClippingGoesByTheNormOfAllShards) {
  for (const std::optional<Optimizer>& optimizer :
       {std::optional<Optimizer>(Sgd{.lr = 1}), std::optional<Optimizer>()}) {
    ModelSpec spec = MixedModel(optimizer);
    spec.settings.max_norm = 2;
    // The shards add up the squares in another order.
    Train(spec, 3).ExpectSame(Train(spec, 1), 1e-5);
  }
}

TEST(ShardsTest, WhatDoesNotFitIsRefusedInTheWordsOfOneServer) {
  const auto refusals = [](int shards) {
    const LocalServer server({}, shards);
    const Model model = Open(server, "a", MixedModel(Adam{}));
    Dice dice;
    Tensor spoilt = dice.Values({200, 3});
    spoilt.mutable_values<float>().back() = NAN;
    std::vector<absl::Status> statuses;
    for (const NamedGradients& gradients :
         std::vector<NamedGradients>{{{"tall", spoilt}},
                                     {{"tall", dice.Values({3, 200})}},
                                     {{"tall", dice.Values({200, 3}, DType::kFloat64)}},
                                     {{"tall", IndexedSlices{Ids({200}), dice.Values({1, 3})}}},
                                     {{"mean", IndexedSlices{Ids({0}), dice.Values({1})}}},
                                     {{"pair", dice.Values({3})}},
                                     {{"t", dice.Values({1, 4})}},
                                     {{"t", IndexedSlices{Ids({1, 2}), dice.Values({2, 5})}}},
                                     {{"other", dice.Values({})}}}) {
      statuses.push_back(model.Push(gradients, 0).status());
    }
    ModelState lacking = Must(model.StateDict());
    lacking.variables.erase("pair");
    statuses.insert(statuses.end(),
                    {model.LoadStateDict(lacking), model.Pull({.names = {{"other"}}}).status(),
                     model.Lookup({{"t", dice.Values({2})}}).status(),
                     model.ImportRows("t", {Ids({1}), dice.Values({2, 4})}),
                     model.ExportRows("other").status()});
    EXPECT_EQ(Must(model.Info()).num_accumulated, 0);
    return statuses;
  };
  const std::vector<absl::Status> alone = refusals(1);
  for (const absl::Status& status : alone) EXPECT_TRUE(Fails(status, kInvalidArgument));
  EXPECT_EQ(refusals(3), alone);
}

TEST(ShardsTest, MemoryAndTrafficAreEvenWithinATenth) {
  NamedTensors many;
  for (int i = 0; i < 300; ++i) many["v" + std::to_string(i)] = Filled(100 + i * i / 20, 0);
  const auto one = [](Shape shape) {
    return NamedTensors{{"most", Tensor::Zeros(DType::kFloat32, std::move(shape))},
                        {"bias", Filled(999, 0)}};
  };
  for (const NamedTensors& variables :
       {many, one({500'000}), one({1, 500'000}), one({4, 3, 40'000}), NamedTensors()}) {
    const LocalServer server({}, 3);
    const Client client = server.Connect();
    const Model model = Must(client.OpenModel(
        "m", {.variables = variables, .tables = {{"t", {.dim = 16}}}, .optimizer = Adam{}}));
    NamedGradients gradients(variables.begin(), variables.end());
    if (variables.empty())
      gradients["t"] = IndexedSlices{Range(200'000), Tensor::Zeros(DType::kFloat32, {200'000, 16})};
    Must(model.Step(gradients, 0));
    if (variables.empty()) Must(model.Lookup({{"t", Range(30'000)}}));

    const std::vector<ShardInfo> shards = Must(client.Info()).shards;
    ASSERT_EQ(shards.size(), 3);
    for (const auto figure :
         {&ShardInfo::memory_stored, &ShardInfo::bytes_received, &ShardInfo::bytes_sent}) {
      const auto [least, most] = std::ranges::minmax(shards, {}, figure);
      EXPECT_GT(least.*figure, 100'000);
      EXPECT_LE(most.*figure, least.*figure * 1.1) << variables.size() << " variables";
    }
  }
}

TEST(ShardsTest, MaxRowsHoldsForAllShardsTogether) {
  const LocalServer server({}, 3);
  ModelSpec spec = TableModel(1);
  spec.tables["t"].max_rows = 100;
  const Model model = Open(server, "a", spec);
  Must(model.Lookup({{"t", Range(1000)}}));
  EXPECT_EQ(Must(model.Info()).table_rows.at("t"), 100);
}

TEST(ShardsTest, EmptySlicesAdvanceEveryShardAndReuseNoGradient) {
  const LocalServer server({}, 2);
  ModelSpec spec = {.variables = {{"w", Tensor::Zeros(DType::kFloat32, {4, 1})}},
                    .optimizer = Sgd{.lr = 1},
                    .reduction = Reduction::kSum,
                    .settings = {.quorum = 2}};
  const Model a = Open(server, "a", spec);
  const Model b = Open(server, "b", spec);
  for (const int step : {0, 1}) {
    Must(a.Push({{"w", Rows({}, {})}}, step));
    const StepResult now = Must(b.Step({{"w", step == 0 ? Rows({3}, {4}) : Rows({}, {})}}, step));
    EXPECT_EQ(now.step, step + 1);
    EXPECT_THAT(now.variables.at("w").ToDoubles(), ElementsAre(0, 0, 0, -4));
  }
}

TEST(ShardsTest, AllSwitchToANewLearningRateAtOneStep) {
  const LocalServer server({}, 3);
  const Model model = Open(server, "a", VectorModel(9));
  Must(model.Push({{"w", Filled(9, 1)}}, 0));
  Must(model.SetHyperparameters({{"lr", 0.25}}));
  EXPECT_TRUE(IsAll(Must(model.Step({{"w", Filled(9, 1)}}, 1)).variables.at("w"), -1.25));
  EXPECT_TRUE(
      IsAll(Must(model.Step({{"w", Filled(9, 1)}}, 2, {.hyperparameters = {{"", {{"lr", 2}}}}}))
                .variables.at("w"),
            -3.25));
}

TEST(ShardsTest, AStaleStepSendsNoPayloadAndStillReadsEveryShard) {
  const LocalServer server({}, 3);
  const Client client = server.Connect();
  const Model model = Must(client.OpenModel("m", VectorModel(kChunkedSize)));
  Must(model.Step({{"w", Filled(kChunkedSize, 1)}}, 0));
  const std::vector<ShardInfo> before = Must(client.Info()).shards;

  const StepResult stale = Must(model.Step({{"w", Filled(kChunkedSize, 1)}}, 0));

  EXPECT_FALSE(stale.accepted);
  EXPECT_TRUE(IsAll(stale.variables.at("w"), -1));
  EXPECT_EQ(Must(model.Info()).stale, 1);
  for (const int shard : {0, 1, 2})
    EXPECT_EQ(Must(client.Info()).shards[shard].bytes_received, before[shard].bytes_received);
}

TEST(ShardsTest, WorkersThatCannotAllFitDoNotDeadlockAcrossShards) {
  constexpr int kWorkers = 8;
  // Each shard has 2 MiB of the variable and as much of its sum, and room for one part at a time.
  const LocalServer server({.max_memory = 7 * kMiB}, 3);
  InParallel(kWorkers, [&](int worker) {
    const Model model =
        Open(server, std::to_string(worker), VectorModel(kChunkedSize, {.quorum = kWorkers}));
    for (int step = 0; step < 3; ++step) {
      EXPECT_TRUE(IsAll(Must(model.Step({{"w", Filled(kChunkedSize, 1)}}, step)).variables.at("w"),
                        -1 - step));
    }
  });
}

TEST(WholeTest, PartsStagedByAWorkerThatStoppedAreFreedAndNeverCount) {
  for (const bool dies : {true, false}) {
    const LocalServer server({.stall_timeout = dies ? kNever : absl::Milliseconds(300)}, 3);
    const Client watcher = server.Connect();
    const Model model = Must(watcher.OpenModel("m", VectorModel(kChunkedSize)));
    Proxy last_shard(server.address(2));
    const Client doomed = ConnectThrough(last_shard);
    const Model theirs = Must(doomed.JoinModel("m"));
    const uint64_t received = Must(watcher.Info()).shards[1].bytes_received;
    last_shard.StrikeAfter(kMiB, Proxy::Direction::kToServer, Proxy::Fault::kFreeze);
    auto step = theirs.StepAsync({{"w", Filled(kChunkedSize, 5)}}, 0);
    WaitUntil("shard 1 has its part", [&] {
      return last_shard.has_struck() && Must(watcher.Info()).shards[1].bytes_received > received;
    });

    if (dies) doomed.Close();
    WaitUntil("the parts are freed", [&] {
      const std::vector<ShardInfo> shards = Must(watcher.Info()).shards;
      return shards[0].memory_in_flight + shards[1].memory_in_flight == 0;
    });
    doomed.Close();
    EXPECT_FALSE(step.get().ok());
    last_shard.Heal();
    EXPECT_TRUE(IsAll(Must(model.Step({{"w", Filled(kChunkedSize, 1)}}, 0)).variables.at("w"), -1));
  }
}

TEST(ShardsTest, AModelThatIsMadeAgainUnderItsNameIsWholeOnEveryShard) {
  const LocalServer server({}, 3);
  const Client client = server.Connect();
  const Model old = Must(client.OpenModel("m", VectorModel(6)));
  for (int size = 7; size < 30; ++size) {
    Must(client.Delete("m"));
    InParallel(3, [&](int) {
      EXPECT_EQ(Must(Open(server, "", VectorModel(size)).Pull()).variables.at("w").size(), size);
    });
  }
  EXPECT_TRUE(Fails(old.Pull(), kNotFound, {"created anew", "open it again"}));
  Must(client.Delete("m"));
  WaitUntil("every shard has let go", [&] { return Must(client.Info()).memory_stored == 0; });
}

}  // namespace
}  // namespace gradpool::test
