// Shared memory, as a worker meets it.
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "tests/client/daemon.h"
#include "tests/client/helpers.h"
#include "tests/support/proxy.h"

namespace gradpool::test {
namespace {

using enum Proxy::Direction;

constexpr int64_t kSize = kChunkedSize;

Model OpenShared(const std::string& address, const ModelSpec& spec, std::string worker = "") {
  return Must(ConnectBy(Transport::kSharedMemory, address, std::move(worker)).OpenModel("m", spec));
}

std::vector<uint64_t> SegmentSizesOf(pid_t process) {
  std::ifstream maps("/proc/" + std::to_string(process) + "/maps");
  std::vector<uint64_t> sizes;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:gradpool") == std::string::npos) continue;
    const uint64_t end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
    sizes.push_back(end - std::stoull(line, nullptr, 16));
  }
  return sizes;
}

size_t SegmentsOf(pid_t process) { return SegmentSizesOf(process).size(); }

void Fill(Tensor& tensor, float value) { std::ranges::fill(tensor.mutable_values<float>(), value); }

Tensor StepBy(const Model& model, const Tensor& gradient, int64_t local_step) {
  return Must(model.Step({{"w", gradient}}, local_step)).variables.at("w");
}

TEST(SharedMemoryTest, IsChosenByItselfAndCarriesTheTensorsBothWays) {
  const LocalServer server({}, 1);
  const Proxy proxy(server.address());
  const Client client = ConnectBy(Transport::kAuto, proxy.address());
  ModelSpec spec = VectorModel(kSize);
  spec.tables = TableModel(8).tables;
  const Model model = Must(client.OpenModel("m", spec));
  const Accumulator sum = Must(client.OpenAccumulator("g"));
  const auto round = [&](int step) {
    EXPECT_TRUE(IsAll(StepBy(model, Filled(kSize, 1), 2 * step), -2 * step - 1));
    const IndexedSlices rows = {Range(9000), Filled(9000 * 8, 1).Reshape({9000, 8})};
    Must(model.Push({{"w", Filled(kSize, 1)}, {"t", rows}}, 2 * step + 1));
    EXPECT_TRUE(IsAll(Must(model.Pull()).variables.at("w"), -2 * step - 2));
    EXPECT_TRUE(IsAll(Must(model.Lookup({{"t", rows.indices}})).rows.at("t"), -step - 1));
    Must(sum.Apply(Filled(kSize, step), step));
    EXPECT_TRUE(IsAll(Must(sum.Take(1)), step));
  };
  round(0);
  const uint64_t before = proxy.passed(kToServer) + proxy.passed(kToClient);

  for (int step = 1; step < 4; ++step) round(step);

  EXPECT_EQ(client.transport(), Transport::kSharedMemory);
  EXPECT_LT(proxy.passed(kToServer) + proxy.passed(kToClient) - before, 20'000);
}

TEST(SharedMemoryTest, GrpcTakesOverIfEitherEndHasNone) {
  const LocalServer without({.shared_memory = false});
  const Client client = ConnectBy(Transport::kAuto, without.address());
  EXPECT_EQ(client.transport(), Transport::kGrpc);
  const Model model = Must(client.OpenModel("m", VectorModel(kSize)));
  EXPECT_TRUE(IsAll(Must(model.GradientBuffers()).at("w"), 0));
  EXPECT_TRUE(IsAll(StepBy(model, Filled(kSize, 1), 0), -1));
  ClientOptions insisting;
  insisting.transport = Transport::kSharedMemory;
  EXPECT_TRUE(Fails(Connect(without.address(), insisting), kFailedPrecondition,
                    {without.address(), "it offers none"}));

  const LocalServer with;
  EXPECT_EQ(ConnectBy(Transport::kGrpc, with.address()).transport(), Transport::kGrpc);
}

TEST(SharedMemoryTest, GrpcTakesOverForWhatTheSystemHasNoRoomFor) {
  const Daemon daemon;
  const Model model = OpenShared(daemon.address(), VectorModel(kSize));
  rlimit usual = {};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small = {kMiB, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);

  Tensor buffer = Must(model.GradientBuffers()).at("w");
  Fill(buffer, 1);
  for (int step = 0; step < 3; ++step) EXPECT_TRUE(IsAll(StepBy(model, buffer, step), -step - 1));

  setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_EQ(SegmentsOf(daemon.id()), 0);
}

TEST(SharedMemoryTest, ResultsStayTheCallersOwnHoweverManyAreKept) {
  constexpr int kSteps = 40;
  const LocalServer server;
  std::vector<Tensor> kept;
  {
    const Model model = OpenShared(server.address(), VectorModel(kMiB / 2));
    for (int step = 0; step < kSteps; ++step) {
      kept.push_back(StepBy(model, Filled(kMiB / 2, 1), step));
      if (step % 2 == 1) Fill(kept.back(), 7);
    }
  }
  for (int step = 0; step < kSteps; ++step)
    EXPECT_TRUE(IsAll(kept[step], step % 2 == 1 ? 7 : -step - 1)) << step;
}

TEST(SharedMemoryTest, AForkKeepsParentAndChildApart) {
  const Daemon daemon;
  const Model model = OpenShared(daemon.address(), VectorModel(kSize));
  Tensor buffer = Must(model.GradientBuffers()).at("w");
  Fill(buffer, 1);
  StepBy(model, buffer, 0);
  Tensor dropped = StepBy(model, buffer, 1);
  Tensor kept = StepBy(model, buffer, 2);
  int go[2];
  ASSERT_EQ(pipe(go), 0);

  const pid_t child = fork();
  if (child == 0) {
    char word = 0;
    const bool is_intact = read(go[0], &word, 1) == 1 && IsAll(dropped, -2);
    Fill(kept, 9);
    Fill(buffer, 9);
    dropped = kept = buffer = {};
    _exit(is_intact ? 0 : 1);
  }
  Fill(dropped, 5);
  dropped = {};
  for (int step = 3; step < 6; ++step) StepBy(model, buffer, step);
  int status = -1;
  ASSERT_EQ(write(go[1], "", 1), 1);
  waitpid(child, &status, 0);

  EXPECT_EQ(status, 0);
  EXPECT_TRUE(IsAll(kept, -3));
  EXPECT_TRUE(IsAll(StepBy(model, buffer, 6), -7));
}

TEST(SharedMemoryTest, AForkedChildDoesNotHideThatAnEmbeddedServerHasClosed) {
  LocalServer server({}, 1);
  const Model model = OpenShared(server.address(), ScalarModel());
  const pid_t child = fork();
  if (child == 0) {
    while (true) pause();
  }

  server.Close();
  const absl::Status status = model.Pull({.call = {.timeout = absl::Seconds(1)}}).status();

  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  // It has given up the shortcut, and tried the port, where the child's copy still listens.
  EXPECT_FALSE(status.ok());
  EXPECT_THAT(std::string(status.message()), testing::Not(HasSubstr("has not answered")));
}

TEST(SharedMemoryTest, ASmallResultDoesNotKeepALargeSegment) {
  const Daemon daemon;
  ModelSpec spec = VectorModel(kSize);
  spec.variables["bias"] = Filled(5000, 3);
  const Model model = OpenShared(daemon.address(), spec);
  Must(model.Pull());
  std::vector<Snapshot> kept(5);
  for (Snapshot& one : kept) one = Must(model.Pull({.names = {{"bias"}}}));

  EXPECT_EQ(SegmentsOf(daemon.id()), 1);
  for (const Snapshot& one : kept) EXPECT_TRUE(IsAll(one.variables.at("bias"), 3));
}

TEST(SharedMemoryTest, GradientBuffersNeedNoOtherSegmentAndMixWithOtherTensors) {
  const Daemon daemon;
  const ModelSpec spec = {.variables = {{"a", Filled(3, 0)},
                                        {"buffer", Filled(5000, 0)},
                                        {"w", Filled(kSize, 0)},
                                        {"z", Filled(777, 0)}},
                          .optimizer = Sgd{.lr = 1},
                          .buffers = {{"buffer", BufferRule::kAssign}}};
  const Model model = OpenShared(daemon.address(), spec);
  NamedTensors buffers = Must(model.GradientBuffers());
  ASSERT_EQ(buffers.size(), 3);
  float value = 0;
  for (auto& [name, buffer] : buffers) Fill(buffer, ++value);
  NamedGradients gradients(buffers.begin(), buffers.end());

  Must(model.Step(gradients, 0, {.names = std::vector<std::string>()}));
  EXPECT_EQ(SegmentsOf(daemon.id()), 1);
  gradients["buffer"] = Filled(5000, 8);
  gradients.erase("a");
  const NamedTensors now = Must(model.Step(gradients, 1)).variables;

  EXPECT_TRUE(IsAll(now.at("a"), -1));
  EXPECT_TRUE(IsAll(now.at("buffer"), 8));
  EXPECT_TRUE(IsAll(now.at("w"), -4));
  EXPECT_TRUE(IsAll(now.at("z"), -6));
  EXPECT_TRUE(IsAll(buffers.at("w"), 2));
  EXPECT_TRUE(Fails(model.GradientBuffers({{"x"}}), kInvalidArgument, {"\"x\"", "\"w\""}));
}

TEST(SharedMemoryTest, LookupsOfAnySizeReadAsTheyDoOverGrpcAndNeverUseIt) {
  const LocalServer server({}, 1);
  const Proxy proxy(server.address());
  const ModelSpec spec = {.tables = {{"empty", {.dim = 4}},
                                     {"half", {.dim = 5, .dtype = DType::kBFloat16}},
                                     {"odd", {.dim = 3, .dtype = DType::kFloat64}},
                                     {"wide", {.dim = 64}}},
                          .optimizer = Sgd{}};
  const Model shared = OpenShared(proxy.address(), spec);
  const Model plain = Must(ConnectBy(Transport::kGrpc, server.address()).OpenModel("m", spec));
  const uint64_t before = proxy.passed(kToClient);

  for (const int64_t count : {17, 1001, 3000, 40'001}) {
    const NamedTensors ids = {
        {"empty", Ids({})}, {"half", Range(7)}, {"odd", Range(count)}, {"wide", Range(count)}};
    const LookupResult expected = Must(plain.Lookup(ids, {.create = false}));
    const LookupResult got = Must(shared.Lookup(ids));
    for (const auto& [table, wanted] : ids) {
      EXPECT_TRUE(SameBits(got.rows.at(table), expected.rows.at(table))) << table << count;
      EXPECT_TRUE(SameBits(got.found.at(table), expected.found.at(table))) << table << count;
    }
  }
  EXPECT_LT(proxy.passed(kToClient) - before, 4000);
}

TEST(SharedMemoryTest, ManyLookupsThatAreKeptLeaveAStepItsSegments) {
  const LocalServer server({}, 1);
  const Proxy proxy(server.address());
  ModelSpec spec = VectorModel(kSize);
  spec.tables = {{"t", {.dim = 8}}};
  const Model model = OpenShared(proxy.address(), spec);
  StepBy(model, Filled(kSize, 1), 0);
  const uint64_t before = proxy.passed(kToServer) + proxy.passed(kToClient);

  std::vector<Tensor> kept(40);
  for (Tensor& rows : kept) rows = Must(model.Lookup({{"t", Range(1000)}})).rows.at("t");
  EXPECT_TRUE(IsAll(StepBy(model, Filled(kSize, 1), 1), -2));

  EXPECT_LT(proxy.passed(kToServer) + proxy.passed(kToClient) - before, 20'000);
  for (const Tensor& rows : kept) EXPECT_TRUE(SameBits(rows, kept.front()));
}

TEST(SharedMemoryTest, AGradientThatIsWrittenOverItsRowsIsReadThere) {
  const Daemon daemon;
  const Model model = OpenShared(daemon.address(), TableModel(1024));
  const Tensor ids = Range(100);
  Tensor rows = Must(model.Lookup({{"t", ids}})).rows.at("t");
  Fill(rows, 1);

  Must(model.Step({{"t", IndexedSlices{ids, rows}}}, 0));

  const auto holds_rows = [&](uint64_t size) { return size >= rows.byte_size(); };
  EXPECT_EQ(std::ranges::count_if(SegmentSizesOf(daemon.id()), holds_rows), 1);
  EXPECT_TRUE(IsAll(Must(model.Lookup({{"t", ids}})).rows.at("t"), -1));
  EXPECT_TRUE(IsAll(rows, 1));
}

TEST(WholeTest, AStepThatIsGivenUpCountsWithItsRowsGradientAsItWas) {
  const LocalServer server;
  const ModelSpec spec = TableModel(1024, {.quorum = 2});
  const Model a = OpenShared(server.address(), spec, "a");
  const Model b = OpenShared(server.address(), spec, "b");
  const Tensor ids = Range(100);
  Tensor rows = Must(a.Lookup({{"t", ids}})).rows.at("t");
  Fill(rows, 2);
  const CallOptions call = {.interrupted = [&] { return Must(b.Info()).num_accumulated == 1; }};
  EXPECT_TRUE(Fails(a.Step({{"t", IndexedSlices{ids, rows}}}, 0, {.call = call}), kCancelled));

  // Neither the caller nor a later result may write where the server has yet to read.
  EXPECT_TRUE(IsAll(rows, 2));
  Fill(rows, 100);
  rows = {};
  Must(a.Lookup({{"t", ids}}));

  Must(b.Step({{"t", IndexedSlices{ids, Tensor::Full(DType::kFloat32, {100, 1024}, 4)}}}, 0));
  EXPECT_TRUE(IsAll(Must(b.Lookup({{"t", ids}})).rows.at("t"), -3));
}

TEST(WholeTest, AStepThatIsGivenUpCountsWithTheGradientAsItWas) {
  for (const bool own_buffers : {true, false}) {
    for (const bool times_out : {true, false}) {
      SCOPED_TRACE(testing::Message() << own_buffers << times_out);
      const LocalServer server;
      const ModelSpec spec = VectorModel(kSize, {.quorum = 2});
      const Model a = OpenShared(server.address(), spec, "a");
      const Model b = OpenShared(server.address(), spec, "b");
      Tensor gradient = own_buffers ? Must(a.GradientBuffers()).at("w") : Filled(kSize, 0);
      Fill(gradient, 2);
      const auto has_counted = [&] { return Must(b.Info()).num_accumulated == 1; };
      const CallOptions call = times_out ? CallOptions{.timeout = absl::Milliseconds(500)}
                                         : CallOptions{.interrupted = has_counted};

      EXPECT_TRUE(Fails(a.Step({{"w", gradient}}, 0, {.call = call}),
                        times_out ? kDeadlineExceeded : kCancelled));
      EXPECT_TRUE(IsAll(gradient, 2));
      Fill(gradient, 100);
      EXPECT_TRUE(Fails(a.Step({{"w", gradient}}, 0), kFailedPrecondition, {"already pushed"}));

      EXPECT_TRUE(IsAll(StepBy(b, Filled(kSize, 4), 0), -3));
      auto next = a.StepAsync({{"w", gradient}}, 1);
      EXPECT_TRUE(IsAll(StepBy(b, Filled(kSize, 0), 1), -53));
      Must(next.get());
    }
  }
}

// Those on which this process hands over segments, and its shortcuts.
int CutLocalSockets() {
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int socket = std::stoi(entry.path().filename());
    int type = 0;
    socklen_t size = sizeof type;
    if (getsockopt(socket, SOL_SOCKET, SO_TYPE, &type, &size) == 0 && type == SOCK_SEQPACKET)
      count += shutdown(socket, SHUT_RDWR) == 0 ? 1 : 0;
  }
  return count;
}

TEST(SharedOnceTest, AStepCountsOnceIfItsSocketsAreCutWhileItWaits) {
  const Daemon daemon;
  const ModelSpec spec = VectorModel(kSize, {.quorum = 2});
  const Model a = OpenShared(daemon.address(), spec, "a");
  const Model b = Must(ConnectBy(Transport::kGrpc, daemon.address()).OpenModel("m", spec));
  Tensor buffer = Must(a.GradientBuffers()).at("w");
  Fill(buffer, 1);
  for (int step = 0; step < 3; ++step) {
    auto waiting = a.StepAsync({{"w", buffer}}, step);
    AwaitWaiters(b, 1);
    if (step == 1) {
      EXPECT_EQ(CutLocalSockets(), 2);
    }

    StepBy(b, Filled(kSize, 3), step);

    const StepResult result = Must(waiting.get());
    EXPECT_TRUE(result.accepted);
    EXPECT_TRUE(IsAll(result.variables.at("w"), -2 * step - 2));
  }
  EXPECT_EQ(Must(b.Info()).accepted, 6);
}

TEST(SharedMemoryTest, SmallCallsTakeTheShortcut) {
  const LocalServer server({}, 1);
  const Proxy proxy(server.address());
  const Client client = ConnectBy(Transport::kAuto, proxy.address());
  const Accumulator sum = Must(client.OpenAccumulator("g"));
  const uint64_t before = proxy.passed(kToServer);

  for (int i = 0; i < 100; ++i) Must(sum.Apply(Floats({1}), 0));

  EXPECT_LT(proxy.passed(kToServer) - before, 500);
  EXPECT_EQ(Must(sum.Take(100)).item(), 1);
}

TEST(SharedMemoryTest, ComesBackWithARestartedServer) {
  Cluster lone(1);
  const Client client = ConnectBy(Transport::kAuto, lone.address());
  Tensor buffer = Must(Must(client.OpenModel("m", VectorModel(kSize))).GradientBuffers()).at("w");
  Fill(buffer, 1);
  for (int life = 0; life < 3; ++life) {
    const Model model = Must(client.OpenModel("m", VectorModel(kSize)));
    for (int step = 0; step < 3; ++step) EXPECT_TRUE(IsAll(StepBy(model, buffer, step), -step - 1));
    EXPECT_EQ(SegmentsOf(lone[0].id()), 2);
    lone.Start(0);
  }
}

TEST(SharedMemoryTest, NothingIsLeftOfAWorkerThatIsKilledAndItsPushStillCounts) {
  const auto files = [] {
    return std::distance(std::filesystem::directory_iterator("/dev/shm"), {});
  };
  const Daemon daemon;
  const int64_t files_before = files();
  const Model a = Must(ConnectBy(Transport::kGrpc, daemon.address())
                           .OpenModel("m", VectorModel(kSize, {.quorum = 2})));
  Process b =
      Must(Process::Start({ProgramFolder() + "scripted_worker", daemon.address(), "b", "step"}));
  AwaitWaiters(a, 1);
  EXPECT_GT(SegmentsOf(daemon.id()), 0);

  b.Signal(SIGKILL);
  b.Wait();

  EXPECT_TRUE(IsAll(StepBy(a, Filled(kSize, 3), 0), -2));
  WaitUntil("the server has no segment", [&] { return SegmentsOf(daemon.id()) == 0; });
  EXPECT_LE(files(), files_before);
}

TEST(BoundedTest, ASteadyWorkerReusesAFewSegmentsAndFreesThemAtItsClose) {
  const Daemon daemon;
  const Client client = ConnectBy(Transport::kSharedMemory, daemon.address());
  const Model model = Must(client.OpenModel("m", VectorModel(10'000)));
  Tensor now;
  for (int step = 0; step < 200; ++step) now = StepBy(model, Filled(10'000, 1), step);
  EXPECT_EQ(SegmentsOf(daemon.id()), 3);

  client.Close();

  WaitUntil("the server has no segment", [&] { return SegmentsOf(daemon.id()) == 0; });
  EXPECT_TRUE(IsAll(now, -200));
}

}  // namespace
}  // namespace gradpool::test
