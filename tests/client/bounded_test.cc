// Bounded: memory and threads do not grow with the number of workers or calls, and size is no
// limit.
#include <unistd.h>

#include <atomic>
#include <filesystem>

#include "tests/client/daemon.h"
#include "tests/client/helpers.h"

namespace gradpool::test {
namespace {

TEST(BoundedTest, WhatCouldNeverFitIsRefusedAtOnceByTheNameOfTheLimit) {
  const LocalServer server({.max_memory = 16 * kMiB});
  const Client client = server.Connect();
  const Accumulator sum = Must(client.OpenAccumulator("g"));
  const Model table = Must(client.OpenModel("table", TableModel(1024)));

  // This model's variable would fit, but not with its sum and a push.
  EXPECT_TRUE(Fails(client.OpenModel("m", VectorModel(2 * kMiB)), kResourceExhausted,
                    {"\"m\"", "--max-memory", "16 MiB"}));
  EXPECT_TRUE(Fails(sum.Apply(Filled(5 * kMiB, 1), 0), kResourceExhausted, {"--max-memory"}));
  EXPECT_TRUE(Fails(table.Lookup({{"t", Range(5000)}}), kResourceExhausted, {"--max-memory"}));

  EXPECT_EQ(Must(table.Info()).table_rows.at("t"), 0);
  EXPECT_TRUE(Must(sum.Apply(Filled(kMiB, 1), 0)));
}

TEST(BoundedTest, ATableStopsGrowingAtTheLimitAndStillTrains) {
  constexpr int64_t kDim = 1024;
  const LocalServer server({.max_memory = 32 * kMiB});
  const Client client = server.Connect();
  const Model model = Must(client.OpenModel("m", TableModel(kDim)));
  const Tensor ids = Range(10'000);

  absl::Status status;
  for (int64_t at = 0; at < ids.size() && status.ok(); at += 100) {
    status = model.Lookup({{"t", ids.Rows(at, at + 100)}}).status();
  }

  EXPECT_TRUE(Fails(status, kResourceExhausted, {"--max-memory"}));
  EXPECT_LE(Must(client.Info()).memory_stored, 32 * kMiB);
  Must(model.Step({{"t", IndexedSlices{Ids({0}), Filled(kDim, 1).Reshape({1, kDim})}}}, 0));
  EXPECT_THAT(RowsOf(model, {0}), testing::Each(-1));
}

TEST(BoundedTest, APushCannotGrowATablePastTheLimit) {
  constexpr int64_t kDim = 64;
  constexpr int64_t kIds = 60'000;  // 15 MiB of gradient, and three times that with Adam's moments.
  const LocalServer server({.max_memory = 32 * kMiB});
  const Client client = server.Connect();
  const Model model =
      Must(client.OpenModel("m", {.tables = {{"t", {.dim = kDim}}}, .optimizer = Adam{}}));
  const IndexedSlices slices = {Range(kIds), Filled(kIds * kDim, 1).Reshape({kIds, kDim})};

  EXPECT_TRUE(Fails(model.Step({{"t", slices}}, 0), kResourceExhausted, {"--max-memory"}));

  EXPECT_EQ(Must(model.Info()).table_rows.at("t"), 0);
  const IndexedSlices few = {slices.indices.Rows(0, 1000), slices.values.Rows(0, 1000)};
  EXPECT_TRUE(Must(model.Step({{"t", few}}, 0)).accepted);
}

TEST(BoundedTest, AnAccumulatorCannotTakeTheRoomThatAModelNeedsForAPush) {
  const LocalServer server({.max_memory = 32 * kMiB});
  const Client client = server.Connect();
  const Model model = Must(client.OpenModel("m", VectorModel(2 * kMiB)));
  const Accumulator sum = Must(client.OpenAccumulator("g"));

  EXPECT_TRUE(Fails(sum.Apply(Filled(3 * kMiB, 1), 0), kResourceExhausted, {"--max-memory"}));

  EXPECT_TRUE(Must(sum.Apply(Filled(kMiB, 1), 0)));
  EXPECT_TRUE(Must(model.Push({{"w", Filled(2 * kMiB, 1)}}, 0)).accepted);
}

TEST(BoundedTest, EachCountIsRefusedByTheNameOfItsFlagUntilThereIsRoomAgain) {
  const LocalServer server({.max_objects = 2, .max_waiters = 1, .max_workers = 2});
  const ModelSpec spec = ScalarModel({.quorum = 2});
  const Client client = server.Connect("a");
  const Model a = Must(client.OpenModel("m", spec));
  const Accumulator sum = Must(client.OpenAccumulator("g"));
  EXPECT_TRUE(Fails(client.OpenAccumulator("h"), kResourceExhausted, {"holds 2", "--max-objects"}));

  auto waiting = a.StepAsync(ScalarGradient(1), 0);
  AwaitWaiters(a, 1);
  const Client other = server.Connect("b");
  const Model b = Must(other.JoinModel("m"));
  EXPECT_TRUE(Fails(sum.Take(1), kResourceExhausted, {"--max-waiters"}));
  EXPECT_TRUE(Fails(b.Step(ScalarGradient(9), 0), kResourceExhausted, {"--max-waiters"}));

  const Model c = Open(server, "c", spec);
  EXPECT_TRUE(
      Fails(c.Push(ScalarGradient(9), 0), kResourceExhausted, {"2 workers", "--max-workers"}));
  other.Close();
  WaitUntil("there is room for another worker", [&] { return c.Push(ScalarGradient(3), 0).ok(); });
  EXPECT_EQ(W(Must(waiting.get())), -2);
  EXPECT_EQ(W(Must(c.Pull({.min_step = 1}))), -2);
  Must(client.Delete("g"));
  Must(client.OpenAccumulator("h"));
}

// 32 workers push at once to a server that has room for two of their gradients.
void Swamp(int64_t bytes, int64_t kept_by_each_connection) {
  constexpr int kWorkers = 32;
  const int64_t limit = 2 * bytes + 2 * bytes;  // The variable and its sum are stored.
  // For the allocator, the buffers that are kept for reuse, and gRPC's read buffers.
  // With no budget, all 32 gradients would be there at once.
  const int64_t margin = 96 * kMiB + kWorkers * kept_by_each_connection;
  const Daemon daemon(limit);
  const int64_t idle = MemoryOf(daemon.id(), "VmHWM");
  const ModelSpec spec = VectorModel(bytes / 4, {.quorum = kWorkers});
  const NamedGradients ones = {{"w", Filled(bytes / 4, 1)}};
  std::vector<Model> models;
  models.reserve(kWorkers);
  for (int i = 0; i < kWorkers; ++i)
    models.push_back(Must(ConnectBy(Transport::kGrpc, daemon.address()).OpenModel("m", spec)));

  daemon.Freeze();
  std::atomic<int> started = 0;
  InParallel(kWorkers, [&](int i) {
    if (++started == kWorkers) daemon.Thaw();
    EXPECT_TRUE(Must(models[i].Push(ones, 0)).accepted);
  });

  EXPECT_TRUE(IsAll(Must(models[0].Pull()).variables.at("w"), -1));
  EXPECT_LE(MemoryOf(daemon.id(), "VmHWM") - idle, limit + margin);
}

TEST(BoundedTest, FastSendersWaitForRoom) { Swamp(8 * kMiB, kMiB); }
TEST(FullBoundedTest, FastSendersWaitForRoom) { Swamp(64 * kMiB, 2 * kMiB); }

TEST(BoundedTest, SendersThroughSharedMemoryWaitForRoomToo) {
  constexpr int kWorkers = 16;
  constexpr int64_t kSize = 2 * kMiB;
  // The variable, its sum, and two pushes.
  const LocalServer server({.max_memory = 4 * kSize * sizeof(float)});
  const ModelSpec spec = VectorModel(kSize, {.quorum = kWorkers});
  const NamedGradients ones = {{"w", Filled(kSize, 1)}};
  InParallel(kWorkers, [&](int i) {
    const Model model =
        Must(ConnectBy(Transport::kSharedMemory, server.address()).OpenModel("m", spec));
    for (int step = 0; step < 3; ++step) {
      if (i % 2 == 0) Must(model.Push(ones, step));
      const Snapshot now =
          i % 2 == 0 ? Must(model.Pull({.min_step = step + 1})) : Must(model.Step(ones, step));
      EXPECT_TRUE(IsAll(now.variables.at("w"), -step - 1));
    }
  });
}

// For each unit: 100 small calls, a wait that times out, and a worker that joins and leaves.
void Soak(int units, int64_t allowed_growth) {
  const Daemon daemon;
  const ModelSpec spec = ScalarModel({.quorum = 1, .max_staleness = std::nullopt});
  const Client client = ConnectAs(daemon.address());
  const Model model = Must(client.OpenModel("m", spec));
  const Accumulator sum = Must(client.OpenAccumulator("g"));
  const auto run = [&](int count) {
    for (int unit = 0; unit < count; ++unit) {
      for (int i = 0; i < 25; ++i) {
        Must(model.Step(ScalarGradient(1), 0));
        Must(model.Pull());
        Must(sum.Apply(Floats({1}), INT64_MAX));
        Must(sum.Take(1));
      }
      const CallOptions at_once = {.timeout = absl::Microseconds(100)};
      const absl::Status wait = unit % 2 == 0
                                    ? sum.Take(1, at_once).status()
                                    : model.Pull({.min_step = INT64_MAX, .call = at_once}).status();
      ASSERT_TRUE(Fails(wait, kDeadlineExceeded));
      const Model visitor = Open(daemon, "", spec);
      Push(visitor, 1, 0);
      Must(visitor.Leave());
    }
  };
  run(100);
  const int64_t server_before = MemoryOf(daemon.id(), "RssAnon");
  const int64_t client_before = MemoryOf(getpid(), "RssAnon");
  const auto handles = [](pid_t process) {
    const std::string folder = "/proc/" + std::to_string(process);
    return std::distance(std::filesystem::directory_iterator(folder + "/task"), {}) +
           std::distance(std::filesystem::directory_iterator(folder + "/fd"), {});
  };
  const int64_t handles_before = handles(daemon.id()) + handles(getpid());

  run(units);

  EXPECT_LE(MemoryOf(daemon.id(), "RssAnon") - server_before, allowed_growth);
  EXPECT_LE(MemoryOf(getpid(), "RssAnon") - client_before, allowed_growth);
  EXPECT_LE(Must(model.Info()).workers.size(), 200);
  // gRPC's own pools add a few threads, up to a limit.
  WaitUntil("threads and descriptors are as they were",
            [&] { return handles(daemon.id()) + handles(getpid()) <= handles_before + 16; });
  AwaitWaiters(model, 0);
  AwaitWaiters(sum, 0);
  WaitUntil("nothing is in flight", [&] { return Must(client.Info()).memory_in_flight == 0; });
}

TEST(BoundedTest, BookkeepingStaysFlat) { Soak(300, 3 * kMiB); }
// The last replies to the 10,000 visitors are still kept, in case they are asked for again.
TEST(FullBoundedTest, BookkeepingStaysFlatOverAMillionCalls) { Soak(10'000, 8 * kMiB); }

TEST(UnblockedTest, AThousandWaitsHoldNoThread) {
  constexpr int kWaits = 1000;
  const Daemon daemon;
  const Model model = Open(daemon, "a", ScalarModel({.quorum = 2}));
  const Model other = Open(daemon, "b", ScalarModel({.quorum = 2}));
  const auto threads = [&] { return std::stoi(StatusField(daemon.id(), "Threads")); };
  const int before = threads();
  std::vector<std::future<absl::StatusOr<Snapshot>>> pulls(kWaits);
  for (auto& pull : pulls) pull = model.PullAsync({.min_step = 1});
  AwaitWaiters(other, kWaits);

  EXPECT_LE(threads(), before + 8);  // gRPC starts a few by itself.
  Push(other, 1, 0);
  Push(model, 3, 0);

  for (auto& pull : pulls) EXPECT_EQ(W(Must(pull.get())), -2);
}

// Finite, and with no period that a misplaced chunk could hide in.
Tensor Numbered(int64_t size) {
  Tensor tensor = Tensor::Uninitialized(DType::kFloat32, {size});
  auto* bits = reinterpret_cast<uint32_t*>(tensor.mutable_data());
  for (int64_t i = 0; i < size; ++i) bits[i] = 0x20000000 + i;
  return tensor;
}

void SendThereAndBack(int64_t size) {
  SCOPED_TRACE(size);
  const LocalServer server;
  const Client client = server.Connect();
  const Tensor sent = Numbered(size);
  const Accumulator sum = Must(client.OpenAccumulator("g"));
  Must(sum.Apply(sent, 0));
  EXPECT_TRUE(SameBits(Must(sum.Take(1)), sent));

  const Model model =
      Must(client.OpenModel("m", {.variables = {{"w", sent}}, .optimizer = Sgd{.lr = 1}}));
  EXPECT_TRUE(SameBits(Must(model.Pull()).variables.at("w"), sent));
  EXPECT_TRUE(IsAll(Must(model.Step({{"w", sent}}, 0)).variables.at("w"), 0));
}

TEST(LargeMessageTest, TensorsOnBothSidesOfGrpcsDefaultCapComeBackTheSame) {
  for (const int64_t size : {kMiB - 1, kMiB, kMiB + 1, 8 * kMiB}) SendThereAndBack(size);
}

TEST(FullLargeMessageTest, SixHundredMebibytesComeBackTheSame) { SendThereAndBack(150 * kMiB); }

TEST(LargeMessageTest, AMillionRowsComeBackTheSame) {
  constexpr int64_t kRows = 1'000'000;
  const LocalServer server;
  const Model model = Open(server, "a", TableModel(4));
  const TableRows rows = {Range(kRows), Numbered(4 * kRows).Reshape({kRows, 4})};

  Must(model.ImportRows("t", rows));

  EXPECT_TRUE(SameBits(Must(model.Lookup({{"t", rows.ids}})).rows.at("t"), rows.values));
}

}  // namespace
}  // namespace gradpool::test
