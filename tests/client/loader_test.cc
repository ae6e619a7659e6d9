// Loaders, edits and tasks through a real server.
#include <algorithm>

#include "tests/client/helpers.h"

namespace gradpool::test {
namespace {

// Its weight i counts how often sample i was trained on.
ModelSpec CountingModel(int64_t size, const Settings& settings = {}) {
  ModelSpec spec = VectorModel(size, settings);
  spec.reduction = Reduction::kSum;
  return spec;
}

Snapshot TrainOn(const Model& model, const Snapshot& now, const std::vector<int64_t>& samples) {
  Tensor gradient = Filled(now.variables.at("w").size(), 0);
  for (const int64_t sample : samples) --gradient.mutable_values<float>()[sample];
  return Must(model.Step({{"w", gradient}}, now.step));
}

TEST(CountedTest, WorkersWithBackupsTrainOnEachSampleOnceAnEpoch) {
  const LocalServer server;
  InParallel(3, [&](int rank) {
    const Model model =
        Open(server, std::to_string(rank), CountingModel(203, {.backups = 1, .start_quorum = 3}));
    const Loader loader = Must(model.OpenLoader({.size = 203, .batch_size = 8}));
    Snapshot now = Must(model.Pull());
    while (loader.epoch() < 3) {
      while (const std::optional<Batch> batch = Must(loader.Next())) {
        EXPECT_THAT(batch->indices.size(), testing::AnyOf(8, 3));
        now = TrainOn(model, now, batch->indices);
      }
    }
    EXPECT_TRUE(IsAll(Must(model.Pull()).variables.at("w"), 3));
  });
}

TEST(CountedTest, AStreamHasOneShortBatchWhateverItsFilesAreLike) {
  const std::vector<int64_t> starts = {0, 9, 9, 10, 27, 44, 45};
  const auto read = [&](const Piece& piece) {
    const int64_t first = starts[piece.file] + piece.first;
    const int64_t end = std::min(first + piece.span.size(), starts[piece.file + 1]);
    std::vector<int64_t> samples;
    for (int64_t sample = first; sample < end; ++sample) samples.push_back(sample);
    return samples;
  };
  const LocalServer server;
  std::atomic<int> short_batches = 0;
  InParallel(2, [&](int rank) {
    const Model model = Open(server, std::to_string(rank), CountingModel(45, {.start_quorum = 2}));
    StreamLoader<int64_t> loader(
        Must(model.OpenLoader({.size = 6, .batch_size = 8, .is_stream = true})), read);
    Snapshot now = Must(model.Pull());
    while (const auto batch = Must(loader.Next())) {
      if (batch->step > now.step) now = Must(model.Pull());
      if (batch->samples.size() != 8) short_batches += batch->samples.size() == 5 ? 1 : 100;
      now = TrainOn(model, now, batch->samples);
    }
    EXPECT_TRUE(IsAll(Must(model.Pull()).variables.at("w"), 1));
  });
  EXPECT_EQ(short_batches, 1);
}

TEST(CountedTest, AnAsynchronousStepNamesTheBatchesThatWereInHandWhenItBegan) {
  const LocalServer server;
  const Model model = Open(server, "a", CountingModel(4));
  const Loader loader = Must(model.OpenLoader({.size = 4, .batch_size = 2, .shuffle = false}));
  Must(loader.Next());
  auto step = model.StepAsync({}, 0);
  Must(loader.Next());
  Must(step.get());
  EXPECT_THAT(Must(model.StateDict()).data.at("data").lacking, ElementsAre(Span{0, 2, 4}));
}

TEST(CountedTest, AStateCarriesTheLedgerToAnotherModel) {
  const LocalServer server;
  const Client client = ConnectAs(server.address(), "a");
  const Dataset dataset = {.size = 20, .batch_size = 4};
  const Model first = Must(client.OpenModel("first", CountingModel(20)));
  TrainOn(first, Must(first.Pull()), Must(Must(first.OpenLoader(dataset)).Next())->indices);

  const Model second = Must(client.OpenModel("second", CountingModel(20)));
  Must(second.LoadStateDict(Must(first.StateDict())));
  const Loader loader = Must(second.OpenLoader(dataset));
  Snapshot now = Must(second.Pull());
  while (const auto batch = Must(loader.Next())) now = TrainOn(second, now, batch->indices);
  EXPECT_EQ(now.step, 5);
  EXPECT_TRUE(IsAll(now.variables.at("w"), 1));
}

TEST(AgreedTest, AnEditReplacesWhatItNamesAndIsNewsToEveryHandle) {
  ModelSpec spec = VectorModel(kChunkedSize);
  for (const char* name : {"a", "b", "c"}) spec.variables[name] = Filled(1, 0);
  const LocalServer server;
  const Model editor = Open(server, "editor", spec);
  const Model other = Open(server, "other", spec);
  Must(other.Step({{"w", Filled(kChunkedSize, -1)}}, 0));

  Tensor mask = Tensor::Zeros(DType::kBool, {kChunkedSize});
  mask.mutable_data()[0] = mask.mutable_data()[kChunkedSize - 1] = std::byte{1};
  NamedTensors values = {{"w", Filled(kChunkedSize, 5)}, {"a", Filled(1, 6)}, {"c", Filled(1, 7)}};
  EXPECT_TRUE(Must(editor.Edit(values, {.masks = {{"w", mask}}})));

  const Snapshot now = Must(other.Pull());
  EXPECT_EQ(now.step, 1);
  EXPECT_THAT(now.news.edited, ElementsAre("a", "c", "w"));
  const std::vector<double> w = now.variables.at("w").ToDoubles();
  EXPECT_THAT((std::vector{w.front(), w.back()}), ElementsAre(5, 5));
  EXPECT_EQ(std::ranges::count(w, 1), kChunkedSize - 2);
  EXPECT_EQ(now.variables.at("b").item() + now.variables.at("c").item(), 7);
  EXPECT_THAT(Must(other.Pull()).news.edited, testing::IsEmpty());
}

TEST(AgreedTest, AnEditThatDoesNotFitChangesNothing) {
  const LocalServer server;
  const Model model = Open(server, "a", VectorModel(8));
  EXPECT_TRUE(Fails(model.Edit({{"v", Filled(8, 1)}}), kInvalidArgument, {"\"v\""}));
  EXPECT_TRUE(Fails(model.Edit({{"w", Filled(8, NAN)}}), kInvalidArgument, {"NaN"}));
  EXPECT_TRUE(Fails(model.Edit({{"w", Filled(8, 1)}}, {.masks = {{"w", Filled(8, 1)}}}),
                    kInvalidArgument, {"mask"}));
  EXPECT_TRUE(
      Fails(model.Edit({{"w", Filled(8, 1)}}, {.extras = {{"x", {Form{"U8", {2}}, "", "abc"}}}}),
            kInvalidArgument, {"\"x\""}));
  EXPECT_TRUE(IsAll(Must(model.Pull()).variables.at("w"), 0));
}

TEST(AgreedTest, AResultCarriesTheHyperparametersWhenTheyHaveChanged) {
  const LocalServer server;
  const Model a = Open(server, "a", VectorModel(1));
  const Model b = Open(server, "b", VectorModel(1));
  Must(b.Pull());
  EXPECT_THAT(Must(b.Pull()).news.hyperparameters, testing::IsEmpty());
  Must(a.Step({}, 0, {.hyperparameters = {{"", {{"lr", 0.5}}}}}));
  EXPECT_EQ(Must(b.Pull()).news.hyperparameters.at("").at("lr"), 0.5);
}

}  // namespace
}  // namespace gradpool::test
