// Connecting, naming things, and parting.
#include <cstdlib>

#include "tests/client/helpers.h"
#include "tests/support/proxy.h"

namespace gradpool::test {
namespace {

using testing::UnorderedElementsAre;

TEST(ClientTest, NamesEachWorkerDifferentlyUnlessTold) {
  const LocalServer server;
  EXPECT_NE(server.Connect().worker(), server.Connect().worker());
  EXPECT_EQ(server.Connect("a").worker(), "a");
}

TEST(ClientTest, FindsTheServerThroughTheEnvironment) {
  const LocalServer server;
  setenv("GRADPOOL_ADDRESS", server.address().c_str(), /*overwrite=*/1);
  EXPECT_EQ(Must(Connect()).address(), server.address());
  unsetenv("GRADPOOL_ADDRESS");
}

TEST(ClientTest, RefusesAMalformedAddressOrWorkerName) {
  const LocalServer server;
  EXPECT_TRUE(Fails(Connect("http://" + server.address()), kInvalidArgument, {"HOST:PORT"}));
  EXPECT_TRUE(Fails(Connect("127.0.0.1:99999"), kInvalidArgument, {"65535"}));
  EXPECT_TRUE(Fails(Connect(server.address(), {.worker = "\xff"}), kInvalidArgument, {"UTF-8"}));
}

TEST(ClientTest, ConnectOutlastsAFailedAttempt) {
  const LocalServer server;
  Proxy proxy(server.address());
  proxy.StrikeAfter(0, Proxy::Direction::kToServer, Proxy::Fault::kCut);

  EXPECT_TRUE(Connect(proxy.address()).ok());
  EXPECT_TRUE(proxy.has_struck());
}

TEST(ClientTest, InfoListsWhatTheServerHolds) {
  const LocalServer server({.max_memory = 64 * kMiB});
  const Client client = server.Connect("a");
  Must(client.OpenSparseAccumulator("e"));
  const Model model = Must(client.OpenModel("m", ScalarModel()));
  Push(model, 1, 0);

  const ServerInfo info = Must(client.Info());

  EXPECT_FALSE(info.version.empty());
  EXPECT_EQ(info.memory_limit, 64 * kMiB);
  EXPECT_GT(info.memory_stored, 0);
  ASSERT_EQ(info.accumulators.size(), 1);
  EXPECT_EQ(info.accumulators[0].name, "e");
  ASSERT_EQ(info.models.size(), 1);
  EXPECT_EQ(info.models[0].name, model.name());
  EXPECT_EQ(info.models[0].step, 1);
  ASSERT_EQ(info.models[0].workers.size(), 1);
  EXPECT_EQ(info.models[0].workers[0].name, "a");
}

TEST(ClientTest, DeleteEndsTheWaitsAndFreesTheName) {
  const LocalServer server;
  const Client client = server.Connect();
  const Model model = Must(client.OpenModel("m", VectorModel(1000)));
  const Accumulator sum = Must(client.OpenAccumulator("g"));
  auto pull = model.PullAsync({.min_step = 1});
  auto take = sum.TakeAsync(1);
  AwaitWaiters(model, 1);
  AwaitWaiters(sum, 1);

  Must(client.Delete("m"));
  Must(client.Delete("g"));

  EXPECT_TRUE(Fails(pull.get(), kNotFound, {"\"m\"", "deleted"}));
  EXPECT_TRUE(Fails(take.get(), kNotFound, {"\"g\"", "deleted"}));
  EXPECT_TRUE(Fails(client.Delete("m"), kNotFound, {"\"m\""}));
  WaitUntil("its memory is free", [&] { return Must(client.Info()).memory_stored == 0; });
  EXPECT_TRUE(Must(client.OpenAccumulator("m")).created());
}

TEST(ClientTest, CloseCancelsCallsAndGivesUpTheLease) {
  const LocalServer server;
  const ModelSpec spec = ScalarModel({.start_quorum = 2, .lease = kNever});
  const Model a = Open(server, "a", spec);
  const Client client = server.Connect("b");
  const Model b = Must(client.OpenModel("m", spec));
  Push(a, 1, 0);
  Push(b, 1, 0);
  auto pull = b.PullAsync({.min_step = 100});
  AwaitWaiters(a, 1);

  client.Close();

  EXPECT_TRUE(Fails(pull.get(), kCancelled, {"closed"}));
  EXPECT_TRUE(Fails(b.Pull(), kCancelled, {"closed"}));
  EXPECT_EQ(Must(a.Step(ScalarGradient(1), 1)).count, 1);
}

TEST(ClientTest, TheLastHandleToGoGivesUpTheLease) {
  const LocalServer server;
  const ModelSpec spec = ScalarModel({.lease = kNever});
  EXPECT_TRUE(Push(Open(server, "gone", spec), 1, 0));

  EXPECT_EQ(Must(Open(server, "a", spec).Step(ScalarGradient(1), 1)).step, 2);
}

TEST(ClientTest, StopServerTellsThoseWhoWait) {
  Server server = Must(Server::Start());
  const Client client = ConnectAs(server.address());
  const Model model = Must(client.OpenModel("m", ScalarModel({.quorum = 2})));
  const Accumulator sum = Must(client.OpenAccumulator("g"));
  auto step = model.StepAsync(ScalarGradient(1), 0);
  auto take = sum.TakeAsync(1);
  AwaitWaiters(model, 1);
  AwaitWaiters(sum, 1);

  Must(ConnectAs(server.address()).StopServer());

  EXPECT_TRUE(Fails(step.get(), kUnavailable, {"shutting down"}));
  EXPECT_TRUE(Fails(take.get(), kUnavailable, {"shutting down"}));
  EXPECT_TRUE(server.Wait().ok());
}

TEST(JoiningTest, ExactlyOneOfManyCreates) {
  const LocalServer server;
  std::vector<int> created(8);
  InParallel(8, [&](int i) { created[i] = Open(server, "", VectorModel(kChunkedSize)).created(); });
  EXPECT_EQ(std::ranges::count(created, 1), 1);
}

TEST(JoiningTest, ChangesNothingThatIsStored) {
  const LocalServer server;
  const Model first = Open(server, "a", ScalarModel());
  Push(first, 1, 0);
  ModelSpec other = ScalarModel({.backups = 2});
  other.variables["w"] = Tensor::Scalar(99.F);
  other.optimizer = Sgd{.lr = 0.5};
  WarningLog log;

  const Model second = Must(log.Connect(server.address()).OpenModel("m", other));

  EXPECT_FALSE(second.created());
  EXPECT_EQ(W(second), -1);
  EXPECT_EQ(second.spec().settings, Settings{});
  EXPECT_EQ(second.spec().optimizer->hyperparameters.at("lr"), 1);
  EXPECT_THAT(log.warnings(),
              UnorderedElementsAre(HasSubstr("lr is 1 on the server, but 0.5 here"),
                                   HasSubstr("backups is 0 on the server, but 2 here")));
}

TEST(JoiningTest, AnotherStructureIsAnErrorThatShowsBoth) {
  const LocalServer server;
  const Client client = server.Connect();
  Must(client.OpenModel("m", VectorModel(2)));
  const auto open = [&](NamedTensors variables, Optimizer optimizer = Sgd{.lr = 1}) {
    return client.OpenModel("m", {.variables = std::move(variables), .optimizer = optimizer});
  };

  EXPECT_TRUE(Fails(open({{"w", Filled(3, 0)}}), kInvalidArgument, {"float32[2]", "float32[3]"}));
  EXPECT_TRUE(Fails(open({{"w", Filled(kChunkedSize, 0)}}), kInvalidArgument, {"float32[2]"}));
  EXPECT_TRUE(Fails(open({{"w", Tensor::Zeros(DType::kFloat64, {2})}}), kInvalidArgument,
                    {"float32[2]", "float64[2]"}));
  EXPECT_TRUE(Fails(open({{"v", Filled(2, 0)}}), kInvalidArgument, {"\"v\"", "\"w\""}));
  EXPECT_TRUE(Fails(open({{"w", Filled(2, 0)}}, Adam{}), kInvalidArgument, {"SGD", "Adam"}));
}

TEST(JoiningTest, AnAccumulatorMustMatchToo) {
  const LocalServer server;
  const Client client = server.Connect();
  EXPECT_TRUE(Must(client.OpenAccumulator("g", {.shape = {2}})).created());

  EXPECT_FALSE(Must(client.OpenAccumulator("g", {.shape = {2}})).created());
  EXPECT_TRUE(Fails(client.OpenAccumulator("g", {.shape = {3}}), kInvalidArgument, {"[2]", "[3]"}));
  EXPECT_TRUE(Fails(client.OpenAccumulator("g", {.shape = {2}, .reduction = Reduction::kSum}),
                    kInvalidArgument, {"mean", "sum"}));
  EXPECT_TRUE(Fails(client.OpenSparseAccumulator("g", {.shape = {2}}), kInvalidArgument,
                    {"dense", "sparse"}));
}

TEST(JoiningTest, ModelsAndAccumulatorsShareTheirNames) {
  const LocalServer server;
  const Client client = server.Connect();
  Must(client.OpenAccumulator("g"));
  Must(client.OpenModel("m", ScalarModel()));

  EXPECT_TRUE(Fails(client.OpenModel("g", ScalarModel()), kInvalidArgument, {"accumulator"}));
  EXPECT_TRUE(Fails(client.JoinModel("g"), kInvalidArgument, {"accumulator"}));
  EXPECT_TRUE(Fails(client.OpenAccumulator("m"), kInvalidArgument, {"model"}));
}

TEST(JoiningTest, CanBeRuledOutOrRequired) {
  const LocalServer server;
  const Client client = server.Connect();
  const OpenOptions only_create = {.if_exists = IfExists::kError};
  Must(client.OpenModel("m", ScalarModel(), only_create));
  Must(client.OpenAccumulator("g", {}, only_create));

  EXPECT_TRUE(Fails(client.OpenModel("m", ScalarModel(), only_create), kAlreadyExists, {"\"m\""}));
  EXPECT_TRUE(Fails(client.OpenAccumulator("g", {}, only_create), kAlreadyExists, {"\"g\""}));
  EXPECT_TRUE(Fails(client.JoinModel("n"), kNotFound, {"\"n\"", "\"m\""}));
  EXPECT_EQ(Describe(Must(client.JoinModel("m")).spec().variables.at("w")), "float32[]");
}

TEST(JoiningTest, SettingsThatMakeNoSenseCreateNothing) {
  const LocalServer server;
  const Client client = server.Connect();
  const struct {
    ModelSpec spec;
    const char* words;
  } cases[] = {
      {ScalarModel({.quorum = 0}), "quorum is 0"},
      {ScalarModel({.quorum = 2, .min_quorum = 3}), "min_quorum is 3"},
      {ScalarModel({.max_staleness = -1}), "max_staleness is -1"},
      {{.variables = ScalarModel().variables, .optimizer = Sgd{.lr = -1}}, "lr is -1"},
      {TableModel(0), "dim is 0"},
      {{}, "no variables"},
  };
  for (const auto& c : cases) {
    EXPECT_TRUE(Fails(client.OpenModel("m", c.spec), kInvalidArgument, {"\"m\"", c.words}));
  }
  EXPECT_TRUE(Must(client.Info()).models.empty());
}

}  // namespace
}  // namespace gradpool::test
