// Checkpoints that are taken, or cut short, in the midst of training.
#include <atomic>
#include <random>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "checkpoint/reader.h"
#include "checkpoint/survey.h"
#include "tests/checkpoint/daemons.h"

namespace gradpool::test {
namespace {

constexpr int64_t kSize = 100'000;
constexpr int64_t kHotRows = 100;

// Each step takes 1 from every weight and every hot row, and adds a row. So any mixture of two
// steps shows.
ModelSpec CountingModel(int64_t dim = 1) {
  ModelSpec spec = VectorModel(kSize, {.quorum = 1});
  spec.tables = TableModel(dim).tables;
  return spec;
}

absl::StatusOr<StepResult> Count(const Model& model, int64_t step) {
  Tensor ids = Range(kHotRows + 1);
  ids.mutable_values<int64_t>().back() = kHotRows + step;
  const int64_t dim = model.spec().tables.at("t").dim;
  const IndexedSlices rows = {ids, Tensor::Full(DType::kFloat32, {kHotRows + 1, dim}, 1)};
  return model.Step({{"w", Filled(kSize, 1)}, {"t", rows}}, step,
                    {.names = std::vector<std::string>()});
}

// `idle` rows with negative ids take no part.
void ExpectWhole(const ModelState& state, int64_t idle = 0) {
  const TableRows& rows = state.tables.at("t");
  EXPECT_TRUE(IsAll(state.variables.at("w"), -state.step));
  EXPECT_EQ(state.optimizer_state.at("w").at("step").item(), state.step);
  ASSERT_EQ(rows.ids.size(), idle + kHotRows + state.step);
  EXPECT_TRUE(IsAll(rows.values.Rows(idle, idle + kHotRows), -state.step));
  EXPECT_TRUE(IsAll(rows.values.Rows(idle + kHotRows, rows.ids.size()), -1));
}

void Crash(int shards, int times) {
  const uint64_t seed = std::random_device()();
  SCOPED_TRACE("seed " + std::to_string(seed));
  std::mt19937_64 random(seed);
  const Scratch scratch;
  std::vector<std::string> folders(shards);
  // Two of three share a folder.
  for (int i = 0; i < shards; ++i) folders[i] = scratch / std::to_string(i / 2);
  Daemons daemons(folders, {{"--checkpoint-every", "15ms"}, {"--keep-checkpoints", "1"}});
  std::atomic<int64_t> acknowledged = 0;
  {
    const Model model = Open(daemons, "first", CountingModel());
    Must(Count(model, 0));
    acknowledged = Must(model.Checkpoint());
  }
  for (int crash = 0; crash < times && !testing::Test::HasFailure(); ++crash) {
    const Client client = daemons.Connect();
    const Model model = Must(client.JoinModel("m"));
    const ModelState state = Must(model.StateDict());
    ASSERT_GE(state.step, acknowledged) << "after crash " << crash;
    ExpectWhole(state);

    const int64_t before = acknowledged;
    absl::StatusOr<int64_t> step = Must(model.Pull()).step;
    const std::jthread training([&] {
      while (step.ok()) {
        const absl::StatusOr<StepResult> result = Count(model, *step);
        step = result.ok() ? absl::StatusOr<int64_t>(result->step) : result.status();
      }
    });
    const std::jthread saving([&] {
      for (absl::StatusOr<int64_t> saved; (saved = model.Checkpoint()).ok();) acknowledged = *saved;
    });
    const absl::Cleanup end_threads = [&] { client.Close(); };
    if (random() % 4 != 0) WaitUntil("one is acknowledged", [&] { return acknowledged > before; });
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 20'000));
    const auto victim = static_cast<int>(random() % (shards + 1));
    victim == shards ? daemons.KillAll() : daemons.Kill(victim);
    client.Close();
    daemons.Start();
  }
  const ModelState last = Must(Must(daemons.Connect().JoinModel("m")).StateDict());
  EXPECT_GE(last.step, acknowledged);
  ExpectWhole(last);
  // A crash leaves nothing that looks like damage.
  for (const std::string& folder : folders) {
    EXPECT_THAT(FoldersIn(folder), testing::Each(testing::Not(HasSubstr("damaged"))));
  }
}

TEST(DurableCrash, ALoneServerComesBackWholeFromEachOfTwentyKills) { Crash(1, 20); }
TEST(DurableCrash, ThreeShardsComeBackWholeFromEachOfTwentyKills) { Crash(3, 20); }
TEST(FullDurableCrash, ALoneServerComesBackWholeFromEachOfTwoHundredKills) { Crash(1, 200); }
TEST(FullDurableCrash, ThreeShardsComeBackWholeFromEachOfTwoHundredKills) { Crash(3, 200); }

using UntornCheckpoint = OnShards;
INSTANTIATE_TEST_SUITE_P(, UntornCheckpoint, testing::Values(1, 3),
                         testing::PrintToStringParamName());

TEST_P(UntornCheckpoint, TrainingGoesOnWhileOneIsWrittenAndLeavesNoMarkOnIt) {
  constexpr int64_t kIdle = 60'000;
  constexpr int64_t kDim = 256;
  Daemons daemons = Launch();
  const Client client = daemons.Connect();
  const Model model = Must(client.OpenModel("m", CountingModel(kDim)));
  // They come first, so that the hot rows are saved last.
  Tensor idle = Range(kIdle);
  for (int64_t& id : idle.mutable_values<int64_t>()) id = -1 - id;
  Must(model.ImportRows("t", {idle, Tensor::Zeros(DType::kFloat32, {kIdle, kDim})}));
  int64_t step = Must(Count(model, 0)).step;
  int64_t number = Must(client.Checkpoint()).number;

  int64_t saved = 0;
  WaitUntil("a whole step is taken during a write", [&] {
    const std::string path = PathOf(++number);
    const auto is_writing = [&] {
      return fs::exists(path) && !fs::exists(path + "/manifest.json");
    };
    auto saving = std::async(std::launch::async, [&] { return Must(model.Checkpoint()); });
    bool overlapped = false;
    while (saving.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      const bool was_writing = is_writing();
      step = Must(Count(model, step)).step;
      overlapped |= was_writing && is_writing();
    }
    saved = saving.get();
    return overlapped;
  });

  daemons.CrashAndRestart();
  const ModelState state = Must(model.StateDict());
  EXPECT_EQ(state.step, saved);
  ExpectWhole(state, kIdle);
}

// The weight and both moments of each id.
using Moments = std::map<int64_t, std::array<float, 3>>;

void AddTo(Moments& moments, const TableRows& rows) {
  for (int64_t i = 0; i < rows.ids.size(); ++i) {
    const std::array row = {rows.values.values<float>()[i],
                            rows.state.at("exp_avg").values<float>()[i],
                            rows.state.at("exp_avg_sq").values<float>()[i]};
    ASSERT_TRUE(moments.emplace(rows.ids.values<int64_t>()[i], row).second);
  }
}

TEST_P(UntornCheckpoint, EachOfFiftyTakenWhileFourWorkersAddIdsEqualsAReplay) {
  const ModelSpec spec = {
      .tables = {{"t", {.dim = 1}}}, .optimizer = Adam{}, .settings = {.quorum = 4}};
  // A row of the worker's own, and a new one.
  const auto gradient = [](int worker, int64_t step) -> NamedGradients {
    return {{"t", Rows({worker, 4 * (step + 1) + worker}, {static_cast<float>(step % 7), 1})}};
  };
  const Daemons daemons = Launch();
  std::vector<Client> clients;
  std::vector<std::jthread> workers;
  {
    const absl::Cleanup end_workers = [&] {
      for (const Client& client : clients) client.Close();
    };
    for (int i = 0; i < 4; ++i) {
      const Model model = Must(clients.emplace_back(daemons.Connect()).OpenModel("m", spec));
      workers.emplace_back([model, i, gradient] {
        for (int64_t step = 0; model.Step(gradient(i, step), step).ok();) ++step;
      });
    }
    const Model watcher = Must(daemons.Connect().JoinModel("m"));
    for (int64_t i = 0, saved = 0; i < 50; ++i) {
      Must(watcher.Pull({.min_step = saved + 1}));
      saved = Must(watcher.Checkpoint(std::to_string(i)));
    }
  }

  const LocalServer elsewhere;
  std::vector<Model> replay;
  replay.reserve(4);
  for (int i = 0; i < 4; ++i) replay.push_back(Open(elsewhere, std::to_string(i), spec));
  std::vector<checkpoint::Surveyed> all = Must(checkpoint::Survey(folder_.path()));
  std::erase_if(all, [](const auto& one) { return !one.manifest || one.manifest->tag.empty(); });
  std::ranges::reverse(all);
  ASSERT_EQ(all.size(), 50);
  int64_t step = 0;
  for (const checkpoint::Surveyed& one : all) {
    const SavedModel model =
        Must(checkpoint::Reader(one.path, *one.manifest).ReadShare({})).models.at("m");
    for (; step < model.step; ++step) {
      for (int i = 0; i < 4; ++i) Must(replay[i].Push(gradient(i, step), step));
    }
    Moments saved;
    Moments replayed;
    while (const auto rows = Must(model.tables.at("t")())) AddTo(saved, *rows);
    AddTo(replayed, Must(replay[0].ExportRows("t", {.with_state = true})));
    ASSERT_EQ(saved.size(), 4 * (step + 1));
    ASSERT_TRUE(saved == replayed) << "at step " << step;
  }
}

}  // namespace
}  // namespace gradpool::test
