// Whole, Untorn and Unblocked: what one client's failure or slowness can do to the others.
#include <cmath>
#include <list>

#include "absl/time/clock.h"
#include "tests/client/helpers.h"
#include "tests/support/proxy.h"

namespace gradpool::test {
namespace {

using enum Proxy::Direction;
using enum Proxy::Fault;

// Of float32: far more than the sockets between a server and a frozen reader can hold.
constexpr int64_t kLargeSize = 6 * kMiB;
constexpr int64_t kLargeBytes = 4 * kLargeSize;

// Two variables, which hold minus the step for as long as every step's gradient is Ones.
ModelSpec TwoVectors(int64_t size, const Settings& settings = {.quorum = 1}) {
  ModelSpec spec = VectorModel(size / 2, settings);
  spec.variables["v"] = Filled(size / 2, 0);
  return spec;
}

NamedGradients Ones(int64_t size) {
  const Tensor ones = Filled(size / 2, 1);
  return {{"v", ones}, {"w", ones}};
}

void ExpectOneStep(const NamedTensors& tensors, int64_t step) {
  ASSERT_FALSE(tensors.empty());
  for (const auto& [name, tensor] : tensors) EXPECT_TRUE(IsAll(tensor, -step)) << name;
}

void AwaitStrike(const Proxy& proxy) {
  WaitUntil("the proxy has struck", [&] { return proxy.has_struck(); });
}

uint64_t InFlight(const Client& client) { return Must(client.Info()).memory_in_flight; }

TEST(WholeTest, APushWithOneBadPartChangesNothing) {
  const LocalServer server;
  ModelSpec spec = TableModel(1);
  spec.variables = {{"v", Filled(2, 0)}, {"w", Filled(kChunkedSize, 0)}};
  const Model model = Open(server, "a", spec);
  const auto push = [&](const std::string& name, const Gradient& part, PushOptions options = {}) {
    NamedGradients gradients = {
        {"t", Rows({0}, {1})}, {"v", Filled(2, 1)}, {"w", Filled(kChunkedSize, 1)}};
    gradients[name] = part;
    options.hyperparameters[""].emplace("lr", 100);
    return model.Push(gradients, 0, options);
  };
  Tensor ends_in_nan = Filled(kChunkedSize, 1);
  ends_in_nan.mutable_values<float>().back() = NAN;
  const Tensor good = Filled(2, 1);

  EXPECT_TRUE(Fails(push("w", ends_in_nan), kInvalidArgument, {"\"m\"", "\"w\"", "NaN"}));
  EXPECT_TRUE(Fails(push("t", Rows({0}, {INFINITY})), kInvalidArgument, {"\"t\"", "infinity"}));
  EXPECT_TRUE(Fails(push("v", Filled(3, 1)), kInvalidArgument, {"\"v\"", "[3]", "[2]"}));
  EXPECT_TRUE(Fails(push("v", Ids({1, 1})), kInvalidArgument, {"int64", "float32"}));
  EXPECT_TRUE(
      Fails(push("v", IndexedSlices{Ids({2}), Floats({1})}), kInvalidArgument, {"index 2"}));
  EXPECT_TRUE(Fails(push("x", good), kInvalidArgument, {"\"x\"", "\"v\""}));
  EXPECT_TRUE(Fails(push("v", good, {.weight = -1}), kInvalidArgument, {"weight is -1"}));
  EXPECT_TRUE(Fails(push("v", good, {.weight = NAN}), kInvalidArgument, {"weight is nan"}));
  EXPECT_TRUE(Fails(push("v", good, {.metrics = {{"loss", NAN}}}), kInvalidArgument, {"loss"}));
  EXPECT_TRUE(Fails(push("v", good, {.hyperparameters = {{"", {{"lr", -1}}}}}), kInvalidArgument,
                    {"lr is -1"}));

  const StepResult result = Must(model.Step({{"v", good}}, 0));
  EXPECT_EQ(result.count, 1);
  EXPECT_TRUE(IsAll(result.variables.at("v"), -1));
  EXPECT_TRUE(IsAll(result.variables.at("w"), 0));
  EXPECT_EQ(Must(model.Info()).table_rows.at("t"), 0);
}

TEST(WholeTest, ASenderThatDiesHalfwayChangesNothing) {
  const LocalServer server;
  const Client witness = server.Connect("b");
  const Model model = Must(witness.OpenModel("m", TwoVectors(kLargeSize)));
  {
    Proxy proxy(server.address());
    const Client client = ConnectThrough(proxy, "a");
    const Model doomed = Must(client.JoinModel("m"));
    proxy.StrikeAfter(kLargeBytes * 3 / 4, kToServer, kFreeze);  // Past the first variable.
    auto step = doomed.StepAsync(Ones(kLargeSize), 0);
    AwaitStrike(proxy);
    EXPECT_GE(InFlight(witness), kLargeBytes);
    client.Close();
    EXPECT_TRUE(Fails(step.get(), kCancelled));
  }

  WaitUntil("its reservation has ended", [&] { return InFlight(witness) == 0; });
  EXPECT_EQ(Must(model.Info()).accepted, 0);
  ExpectOneStep(Must(model.Step(Ones(kLargeSize), 0)).variables, 1);
}

TEST(WholeTest, APushThatGoesStaleOnItsWayIsDroppedWhole) {
  const LocalServer server({.stall_timeout = kNever});
  Proxy proxy(server.address());
  const Model late = Open(proxy, "a", TwoVectors(kLargeSize));
  proxy.StrikeAfter(kLargeBytes * 3 / 4, kToServer, kFreeze);
  auto step = late.StepAsync(Ones(kLargeSize), 0);
  AwaitStrike(proxy);
  Must(Open(server, "b", TwoVectors(kLargeSize)).Push(Ones(kLargeSize), 0));

  proxy.Heal();

  const StepResult result = Must(step.get());
  EXPECT_FALSE(result.accepted);
  ExpectOneStep(result.variables, 1);
}

TEST(WholeTest, AStalePushIsAnsweredBeforeItsPayloadTravels) {
  const LocalServer server;
  const Proxy proxy(server.address());
  const Model model = Open(proxy, "a", TwoVectors(kChunkedSize));
  Must(model.Skip(0));
  const uint64_t before = proxy.passed(kToServer);

  EXPECT_FALSE(Must(model.Push(Ones(kChunkedSize), 0)).accepted);

  EXPECT_LT(proxy.passed(kToServer) - before, 64 << 10);
}

// Runs `read` on several threads while `write` takes one step after another.
void RaceReadersAgainstSteps(const std::function<void(int64_t step)>& write,
                             const std::function<int64_t(int reader)>& read) {
  constexpr int64_t kSteps = 60;
  constexpr int kReaders = 3;
  InParallel(kReaders + 1, [&](int thread) {
    if (thread == kReaders) {
      for (int64_t step = 0; step < kSteps; ++step) write(step);
    } else {
      WaitUntil("the last step is read", [&] { return read(thread) == kSteps; });
    }
  });
}

TEST(UntornTest, PullsAndStatesThatRaceWithStepsEachHoldOneStep) {
  const LocalServer server;
  const Model writer = Open(server, "writer", TwoVectors(kChunkedSize));
  const Model reader = Open(server, "reader", TwoVectors(kChunkedSize));
  const NamedGradients ones = Ones(kChunkedSize);
  const auto check = [](const auto& read) {
    ExpectOneStep(read.variables, read.step);
    return read.step;
  };
  RaceReadersAgainstSteps(
      [&](int64_t step) { Must(writer.Push(ones, step)); },
      [&](int i) { return i == 0 ? check(Must(reader.StateDict())) : check(Must(reader.Pull())); });
}

TEST(UntornTest, LookupsAndExportsThatRaceWithStepsEachHoldOneStep) {
  constexpr int64_t kRows = 4096;
  constexpr int64_t kDim = 96;
  const LocalServer server;
  ModelSpec spec = TableModel(kDim);
  spec.tables["u"] = spec.tables.at("t");
  const Model writer = Open(server, "writer", spec);
  const Model reader = Open(server, "reader", spec);
  const NamedTensors ids = {{"t", Range(kRows)}, {"u", Range(kRows)}};
  const IndexedSlices ones = {Range(kRows), Tensor::Full(DType::kFloat32, {kRows, kDim}, 1)};
  Must(writer.Lookup(ids));
  RaceReadersAgainstSteps(
      [&](int64_t step) { Must(writer.Push({{"t", ones}, {"u", ones}}, step)); },
      [&](int) {
        const Tensor exported = Must(reader.ExportRows("t")).values;
        EXPECT_TRUE(IsAll(exported, exported.values<float>()[0]));
        const LookupResult found = Must(reader.Lookup(ids));
        ExpectOneStep(found.rows, found.step);
        return found.step;
      });
}

TEST(UntornTest, ASlowReaderGetsTheStepThatItBeganWith) {
  const LocalServer server({.stall_timeout = kNever});
  Proxy proxy(server.address());
  const Model writer = Open(server, "writer", TwoVectors(kLargeSize));
  const Model reader = Must(ConnectThrough(proxy).JoinModel("m"));
  const NamedGradients ones = Ones(kLargeSize);
  proxy.StrikeAfter(kMiB, kToClient, kFreeze);
  auto pull = reader.PullAsync();

  for (int step = 0; step < 5; ++step) {
    AwaitStrike(proxy);
    Must(writer.Push(ones, step));
    proxy.StrikeAfter(3 * kMiB, kToClient, kFreeze);
  }
  proxy.Heal();

  const Snapshot snapshot = Must(pull.get());
  EXPECT_EQ(snapshot.step, 0);
  ExpectOneStep(snapshot.variables, 0);
}

// Each freezes in the middle of another step's variables, and only the oldest of those is kept.
TEST(UntornTest, FrozenReadersHoldTheOldVersionsThatFitAndTheOthersStartAgain) {
  constexpr int kReaders = 4;
  // The weights, their sum, a push, and two versions.
  const LocalServer server({.max_memory = 5 * kLargeBytes + kMiB, .stall_timeout = kNever});
  const Client client = server.Connect("writer");
  const Model writer = Must(client.OpenModel("m", TwoVectors(kLargeSize)));
  std::vector<std::future<absl::StatusOr<Snapshot>>> pulls;
  std::list<Proxy> proxies;
  for (int step = 0; step < kReaders; ++step) {
    Proxy& proxy = proxies.emplace_back(server.address());
    const Model reader = Must(ConnectThrough(proxy).JoinModel("m"));
    proxy.StrikeAfter(kMiB, kToClient, kFreeze);
    pulls.push_back(reader.PullAsync());
    AwaitStrike(proxy);
    ExpectOneStep(Must(writer.Step(Ones(kLargeSize), step)).variables, step + 1);
  }
  WaitUntil("two versions are held", [&] { return InFlight(client) == 2 * kLargeBytes; });

  for (Proxy& proxy : proxies) proxy.Heal();

  for (int i = 0; i < kReaders; ++i) {
    const Snapshot snapshot = Must(pulls[i].get());
    EXPECT_EQ(snapshot.step, i < 2 ? i : kReaders);
    ExpectOneStep(snapshot.variables, snapshot.step);
  }
  WaitUntil("no version is held", [&] { return InFlight(client) == 0; });
}

TEST(UnblockedTest, AFrozenSenderLosesTheBudgetThatItHeld) {
  // The variables, their sum, and room for one push but not for two.
  const LocalServer server(
      {.max_memory = kLargeBytes * 7 / 2, .stall_timeout = absl::Milliseconds(500)});
  const Settings settings = {.quorum = 1, .max_staleness = std::nullopt};
  Proxy proxy(server.address());
  const Model model = Open(server, "b", TwoVectors(kLargeSize, settings));
  const Model frozen = Must(ConnectThrough(proxy, "a").JoinModel("m"));
  proxy.StrikeAfter(kLargeBytes / 2, kToServer, kFreeze);
  auto step = frozen.StepAsync(Ones(kLargeSize), 0);
  AwaitStrike(proxy);

  ExpectOneStep(Must(model.Step(Ones(kLargeSize), 0)).variables, 1);

  // Once it moves again, its client starts the push afresh.
  proxy.Heal();
  ExpectOneStep(Must(step.get()).variables, 2);
}

// Three steps are taken while a reader is frozen, and none of its memory stays in flight.
void StepPastAFrozenReader(const ServerOptions& options) {
  const LocalServer server(options);
  Proxy proxy(server.address());
  const Model writer = Open(server, "writer", TwoVectors(kLargeSize));
  const Model reader = Must(ConnectThrough(proxy).JoinModel("m"));
  proxy.StrikeAfter(kMiB, kToClient, kFreeze);
  auto pull = reader.PullAsync();
  AwaitStrike(proxy);

  // Long before gRPC's pings would find the connection dead.
  const PushOptions soon = {.call = {.timeout = absl::Seconds(15)}};
  for (int step = 0; step < 3; ++step) Must(writer.Push(Ones(kLargeSize), step, soon));
  Must(writer.Pull());
  const Client client = server.Connect();
  WaitUntil("no version is held", [&] { return InFlight(client) == 0; });

  proxy.Heal();
  ExpectOneStep(Must(pull.get()).variables, 3);
}

TEST(UnblockedTest, AFrozenReaderIsCutOffAndItsVersionFreed) {
  // Room for the reader's version and a push, and so that version is kept until the cut.
  StepPastAFrozenReader(
      {.max_memory = kLargeBytes * 9 / 2, .stall_timeout = absl::Milliseconds(500)});
}

TEST(UnblockedTest, AReaderNeverHoldsTheRoomThatAPushNeeds) {
  StepPastAFrozenReader({.max_memory = kLargeBytes * 7 / 2, .stall_timeout = kNever});
}

TEST(UnblockedTest, ALinkTooSlowForWholeChunksStillGetsAPushThrough) {
  const LocalServer server({.stall_timeout = absl::Milliseconds(300)});
  Proxy proxy(server.address());
  const ModelSpec spec = VectorModel(kMiB);
  const Model model = Open(server, "a", spec);
  const Model slow = Open(proxy, "b", spec);
  const std::jthread throttle([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); absl::SleepFor(absl::Milliseconds(40))) {
      proxy.StrikeAfter(kMiB / 8, kToServer, kFreeze);
    }
    proxy.Heal();
  });

  EXPECT_TRUE(Must(slow.Push({{"w", Filled(kMiB, 1)}}, 0)).accepted);

  EXPECT_TRUE(IsAll(Must(model.Pull()).variables.at("w"), -1));
}

TEST(UnblockedTest, AWorkerThatFreezesWhileItWaitsHoldsUpNoStep) {
  const LocalServer server({.stall_timeout = kNever});
  Proxy proxy(server.address());
  const ModelSpec spec = TwoVectors(kLargeSize, {.quorum = 2});
  const Model a = Open(server, "a", spec);
  const Model b = Open(server, "b", spec);
  const NamedGradients ones = Ones(kLargeSize);
  auto frozen = Open(proxy, "c", spec).StepAsync(ones, 0);
  AwaitWaiters(a, 1);
  proxy.Freeze();

  ExpectOneStep(Must(a.Step(ones, 0)).variables, 1);
  for (int step = 1; step < 4; ++step) {
    Must(b.Push(ones, step));
    ExpectOneStep(Must(a.Step(ones, step)).variables, step + 1);
  }

  proxy.Heal();
  const StepResult result = Must(frozen.get());
  EXPECT_TRUE(result.accepted);
  ExpectOneStep(result.variables, result.step);
}

TEST(UnblockedTest, AFrozenTakerHoldsUpNoLaterTake) {
  const LocalServer server({.stall_timeout = kNever});
  Proxy proxy(server.address());
  const Accumulator mean = Must(server.Connect().OpenAccumulator("g"));
  auto frozen = Must(ConnectThrough(proxy).OpenAccumulator("g")).TakeAsync(1);
  AwaitWaiters(mean, 1);
  proxy.Freeze();

  Must(mean.Apply(Filled(kLargeSize, 1), 0));
  Must(mean.Apply(Filled(kLargeSize, 2), 1));
  EXPECT_TRUE(IsAll(Must(mean.Take(1)), 2));

  proxy.Heal();
  EXPECT_TRUE(IsAll(Must(frozen.get()), 1));
}

}  // namespace
}  // namespace gradpool::test
