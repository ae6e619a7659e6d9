// Large payloads over plain TCP connections beside the stream, and gRPC when those fail.
#include <sys/resource.h>

#include <atomic>
#include <numeric>
#include <random>
#include <set>

#include "tests/client/helpers.h"
#include "tests/server/keys.h"
#include "wire/pipes/pipes.h"

namespace gradpool::test {
namespace {

constexpr int64_t kPipedSize = 6 * kMiB + 3;  // More than the kernel's buffers hold.
constexpr uint64_t kPipedBytes = 4 * kPipedSize;

// A proxy that tells pipes from gRPC's connections.
class PipeProxy {
 public:
  explicit PipeProxy(const std::string& server) : proxy(server) {
    proxy.Filter([this](int connection, std::string_view bytes) {
      if (bytes.starts_with("gradpool")) pipes_.insert(connection);
      saw_sevens = saw_sevens || bytes.find("77777777") != std::string_view::npos;
      if (!pipes_.contains(connection)) return true;
      opened = pipes_.size();
      if (!swallows) piped += bytes.size();
      return !swallows;
    });
  }

  std::atomic<uint64_t> opened = 0;
  std::atomic<uint64_t> piped = 0;
  std::atomic<bool> swallows = false;
  std::atomic<bool> saw_sevens = false;

 private:
  std::set<int> pipes_;

 public:
  Proxy proxy;  // Last, so that its thread ends first.
};

Tensor Counting(int64_t size) {
  Tensor tensor = Tensor::Uninitialized(DType::kFloat32, {size});
  const std::span<float> values = tensor.mutable_values<float>();
  std::iota(values.begin(), values.end(), 0.F);
  return tensor;
}

Model OpenPiped(const std::string& address, int64_t size, const Settings& settings = {}) {
  return Must(ConnectBy(Transport::kNetwork, address).OpenModel("m", VectorModel(size, settings)));
}

void ExpectStepOfOnes(const Model& model, int64_t step, int64_t size = kPipedSize) {
  EXPECT_TRUE(IsAll(Must(model.Step({{"w", Filled(size, 1)}}, step)).variables.at("w"), -step - 1));
}

TEST(PipesTest, CarryLargePayloadsBothWaysWithEveryElementInItsPlace) {
  const LocalServer server({}, 1);
  PipeProxy way(server.address());
  const Client client = ConnectBy(Transport::kNetwork, way.proxy.address());
  EXPECT_EQ(client.transport(), Transport::kNetwork);
  const NamedTensors variables = {
      {"a", Counting(5)}, {"b", Counting(kPipedSize)}, {"c", Counting(5000)}};
  const Model model = Must(client.OpenModel("m", {.variables = variables, .optimizer = Sgd{}}));
  for (const auto& [name, value] : Must(model.Pull()).variables)
    EXPECT_TRUE(SameBits(value, variables.at(name))) << name;
  EXPECT_EQ(way.opened, wire::Pipes::kCount);
  EXPECT_GT(way.piped, 2 * kPipedBytes);
}

TEST(PipesTest, AreOpenedByThemselvesOnceAPayloadIsLargeAndNeverForGrpc) {
  const LocalServer server({.shared_memory = false}, 1);
  PipeProxy way(server.address());
  const Client client = ConnectBy(Transport::kAuto, way.proxy.address());
  Must(Must(client.OpenModel("small", VectorModel(1000))).Pull());
  ExpectStepOfOnes(Open(way.proxy, "grpc", VectorModel(kPipedSize, {.quorum = 1})), 0);
  EXPECT_EQ(way.opened, 0);
  EXPECT_EQ(client.transport(), Transport::kGrpc);

  const Model reader = Must(client.JoinModel("m"));
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(IsAll(Must(reader.Pull()).variables.at("w"), -1));
  EXPECT_GT(way.piped, kPipedBytes);
  EXPECT_EQ(client.transport(), Transport::kNetwork);
}

TEST(PipesTest, GoOnAfterPushesThatWereStaleOrRefused) {
  const LocalServer server;
  const Client client = ConnectBy(Transport::kNetwork, server.address());
  const Model model = Must(client.OpenModel("m", VectorModel(kPipedSize)));
  for (int64_t step = 0; step < 4; ++step) {
    ExpectStepOfOnes(model, step);
    EXPECT_FALSE(Must(model.Push({{"w", Filled(kPipedSize, 7)}}, step)).accepted);
    const StepResult stale = Must(model.Step({{"w", Filled(kPipedSize, 7)}}, step));
    EXPECT_TRUE(IsAll(stale.variables.at("w"), -step - 1));
    EXPECT_TRUE(Fails(model.Push({{"w", Filled(kPipedSize - 1, 7)}}, step + 1), kInvalidArgument));
  }
  EXPECT_EQ(client.transport(), Transport::kNetwork);
}

TEST(BoundedInPipesTest, APushThatWasGivenNoRoomSendsNothing) {
  const LocalServer server({}, 1);
  PipeProxy way(server.address());
  const Model model = OpenPiped(way.proxy.address(), kPipedSize);
  ExpectStepOfOnes(model, 0);
  const uint64_t before = way.piped;
  EXPECT_FALSE(Must(model.Push({{"w", Filled(kPipedSize, 7)}}, 0)).accepted);
  EXPECT_GT(before, 2 * kPipedBytes);
  EXPECT_EQ(way.piped, before);
}

TEST(PipesTest, LeaveHalfOfAClientsDescriptorsFree) {
  const Daemon daemon;
  rlimit usual = {};
  getrlimit(RLIMIT_NOFILE, &usual);
  const rlimit few = {64, usual.rlim_max};
  setrlimit(RLIMIT_NOFILE, &few);
  std::vector<Client> clients(10, ConnectBy(Transport::kNetwork, daemon.address()));
  for (Client& client : clients) client = ConnectBy(Transport::kNetwork, daemon.address());
  ExpectStepOfOnes(Must(clients.back().OpenModel("m", VectorModel(kPipedSize))), 0);
  setrlimit(RLIMIT_NOFILE, &usual);
  EXPECT_EQ(clients.front().transport(), Transport::kNetwork);
  EXPECT_EQ(clients.back().transport(), Transport::kGrpc);
}

TEST(PipesTest, AreGivenUpWhenACallTimesOutInThem) {
  const LocalServer server({}, 1);
  PipeProxy way(server.address());
  const Client client = ConnectBy(Transport::kNetwork, way.proxy.address());
  const Model model = Must(client.OpenModel("m", VectorModel(kPipedSize)));
  way.swallows = true;
  EXPECT_TRUE(
      Fails(model.Step({{"w", Filled(kPipedSize, 1)}}, 0, {.call = {.timeout = absl::Seconds(2)}}),
            absl::StatusCode::kDeadlineExceeded));
  EXPECT_EQ(client.transport(), Transport::kGrpc);
}

TEST(PipesTest, OpenOverIpv6) {
  auto server = Server::Start({.listen = "[::1]:0"});
  if (!server.ok()) GTEST_SKIP() << server.status();
  EXPECT_EQ(ConnectBy(Transport::kNetwork, server->address()).transport(), Transport::kNetwork);
}

TEST(PipesTest, AreUnderTlsIfTheStreamIs) {
  const Keys keys;
  const Tensor sevens = Filled(kChunkedSize, std::bit_cast<float>(0x37373737));
  for (const bool has_tls : {false, true}) {
    const LocalServer server(has_tls ? keys.ForServer() : ServerOptions(), 1);
    PipeProxy way(server.address());
    ClientOptions options = has_tls ? keys.ForClient() : ClientOptions();
    options.transport = Transport::kNetwork;
    const Model model =
        Must(Must(Connect(way.proxy.address(), options))
                 .OpenModel("m", {.variables = {{"w", sevens}}, .optimizer = Sgd{}}));
    EXPECT_TRUE(SameBits(Must(model.Pull()).variables.at("w"), sevens));
    EXPECT_GT(way.piped, 2 * sevens.byte_size());
    EXPECT_EQ(way.saw_sevens, !has_tls);
  }
}

TEST(PipesTest, LeaveAllToGrpcIfTheyCannotBeOpened) {
  const LocalServer server({}, 1);
  PipeProxy way(server.address());
  way.swallows = true;
  const Client client = ConnectBy(Transport::kNetwork, way.proxy.address());
  ExpectStepOfOnes(Must(client.OpenModel("m", VectorModel(kPipedSize))), 0);
  EXPECT_EQ(client.transport(), Transport::kGrpc);

  way.swallows = false;
  WaitUntil("pipes are tried again", [&] {
    Must(client.Info());
    return client.transport() == Transport::kNetwork;
  });
}

TEST(PipesTest, LeaveACallToGrpcIfTheyGoDead) {
  const LocalServer server({.stall_timeout = absl::Seconds(1)}, 1);
  PipeProxy way(server.address());
  const Model model = OpenPiped(way.proxy.address(), kPipedSize);
  way.swallows = true;
  ExpectStepOfOnes(model, 0);
}

TEST(OnceInPipesTest, AStepCountsOnceWhereverItIsCut) {
  const LocalServer server({.stall_timeout = absl::Seconds(1)}, 1);
  Proxy proxy(server.address());
  const Settings settings = {.quorum = 1, .max_staleness = std::nullopt, .repeat_pushes = true};
  std::mt19937_64 random(/*seed=*/7);
  for (int64_t step = 0; step < 16; ++step) {
    const Model model = OpenPiped(proxy.address(), kChunkedSize, settings);
    proxy.StrikeAfter(random() % (4 * kChunkedSize),
                      step % 2 == 0 ? Proxy::Direction::kToServer : Proxy::Direction::kToClient,
                      step % 4 < 2 ? Proxy::Fault::kCut : Proxy::Fault::kCutClient);
    ExpectStepOfOnes(model, step, kChunkedSize);
    EXPECT_TRUE(proxy.has_struck());
    proxy.Heal();
  }
}

TEST(UnblockedInPipesTest, AFrozenClientLosesTheMemoryThatItHeld) {
  const LocalServer server({.stall_timeout = absl::Seconds(1)}, 1);
  Proxy proxy(server.address());
  const Client witness = server.Connect();
  int64_t step = 0;
  for (const auto direction : {Proxy::Direction::kToServer, Proxy::Direction::kToClient}) {
    const Model model = OpenPiped(proxy.address(), kPipedSize, {.quorum = 1});
    const Model other = Must(witness.JoinModel("m"));
    proxy.StrikeAfter(kMiB, direction, Proxy::Fault::kFreeze);
    const bool is_push = direction == Proxy::Direction::kToServer;
    auto call = std::async(std::launch::async, [&] {
      return is_push ? model.Push({{"w", Filled(kPipedSize, 7)}}, step).status()
                     : model.Pull().status();
    });
    WaitUntil("it is frozen", [&] { return proxy.has_struck(); });
    ExpectStepOfOnes(other, step);
    WaitUntil("nothing is in flight", [&] { return Must(witness.Info()).memory_in_flight == 0; });
    proxy.Heal();
    Must(call.get());
    EXPECT_TRUE(IsAll(Must(model.Pull()).variables.at("w"), -++step));
  }
}

}  // namespace
}  // namespace gradpool::test
