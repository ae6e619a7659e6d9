// One worker's finite garbage, and edits that pushes under way must not undo.
#include "absl/strings/str_format.h"
#include "tests/client/helpers.h"

namespace gradpool::test {
namespace {

using testing::IsEmpty;

constexpr int64_t kPushSize = 300;

// In a cluster, only the last shard sees `last`.
NamedGradients EndingIn(double last, DType dtype = DType::kFloat32) {
  std::vector<double> values(kPushSize, 1);
  values.back() = last;
  return {{"w", Tensor::Vector(values).Cast(dtype)}};
}

WorkerInfo InfoOf(const Model& model, const std::string& worker) {
  const std::vector<WorkerInfo> workers = Must(model.Info()).workers;
  const auto found = std::ranges::find(workers, worker, &WorkerInfo::name);
  return found == workers.end() ? WorkerInfo() : *found;
}

TEST(BadPushTest, OneThatWouldOverflowIsRefusedAndOneThatWouldNotCounts) {
  const struct {
    Optimizer optimizer;
    double value;
    double weight;
    const char* overflows;  // Null if it counts.
    std::optional<double> max_norm;
    DType dtype = DType::kFloat32;
  } kCases[] = {
      {Sgd{}, 1e38, 32, "the step's sum", 1},
      {Sgd{}, -3e38, 1, "the step's sum"},
      {Sgd{}, 1e9, 1e30, "the step's sum"},
      {Adam{}, 1e25, 1, "the optimizer's state"},
      {Adagrad{}, 1e19, 1, "the optimizer's state", std::nullopt, DType::kBFloat16},
      {Sgd{}, 1e200, 1, "the gradient's norm", std::nullopt, DType::kFloat64},
      {Adam{}, 1e25, 1, nullptr, 1},
      {Sgd{}, 1e25, 1, nullptr},
      {Adam{}, 1e12, 1e12, nullptr},
  };
  const LocalServer server;
  const Client client = server.Connect("bad");
  for (int i = 0; const auto& c : kCases) {
    SCOPED_TRACE(i);
    const Model model = Must(client.OpenModel(
        std::to_string(i++), {.variables = {{"w", Tensor::Zeros(c.dtype, {kPushSize})}},
                              .optimizer = c.optimizer,
                              .settings = {.max_norm = c.max_norm}}));
    const auto result = model.Step(EndingIn(c.value, c.dtype), 0, {.weight = c.weight});
    if (c.overflows == nullptr) {
      EXPECT_LT(Must(result).variables.at("w").ToDoubles().back(), 0);
      continue;
    }
    EXPECT_TRUE(Fails(result, kInvalidArgument, {"variable \"w\"", c.overflows}));
    EXPECT_EQ(InfoOf(model, "bad").overflowing, 1);
    EXPECT_THAT(Must(model.Info()).warnings, ElementsAre(HasSubstr("worker \"bad\"")));
    EXPECT_LT(Must(model.Step(EndingIn(1, c.dtype), 0)).variables.at("w").ToDoubles().back(), 0);
  }
}

TEST(BadPushTest, OneFarFromTheRestCountsAndOnlyItsWorkerIsNamed) {
  for (const int bad_step : {0, 5}) {
    const LocalServer server;
    const Model bad = Open(server, "bad", VectorModel(kPushSize, {.quorum = 2}));
    const Model good = Open(server, "good", VectorModel(kPushSize, {.quorum = 2}));
    for (int step = 0; step < 8; ++step) {
      Must(bad.Push(EndingIn(step == bad_step ? 2e6 + 1 : 1), step));
      Must(good.Step(EndingIn(1), step));
    }
    EXPECT_EQ(Must(good.Pull()).variables.at("w").ToDoubles().back(), -1e6 - 8);
    EXPECT_EQ(InfoOf(good, "bad").outlying, 1);
    EXPECT_EQ(InfoOf(good, "good").outlying, 0);
    EXPECT_THAT(Must(good.Info()).warnings,
                ElementsAre(HasSubstr(absl::StrFormat("\"bad\" counted in step %d", bad_step))));
  }
}

TEST(BadPushTest, AWeightFarFromTheRestIsNamedEvenWithNoGradient) {
  const LocalServer server;
  const Model bad = Open(server, "bad", ScalarModel({.quorum = 2}));
  const Model good = Open(server, "good", ScalarModel({.quorum = 2}));
  for (int step = 0; const double weight : {1., 5000., 1e20}) {
    Must(bad.Push(ScalarGradient(0), step, {.weight = weight}));
    Must(good.Step(ScalarGradient(1), step++));
  }
  EXPECT_EQ(InfoOf(good, "bad").outlying, 1);
  EXPECT_THAT(Must(good.Info()).warnings, ElementsAre(HasSubstr("a weight of 1e+20")));
}

TEST(BadPushTest, AWorkerThatMakesMostOfThePushesIsNamedAllTheSame) {
  const LocalServer server;
  const Model bad = Open(server, "bad", ScalarModel({.quorum = 1}));
  const Model good = Open(server, "good", ScalarModel({.quorum = 1}));
  for (int step = 0; step < 40; ++step) step % 4 == 3 ? Push(good, 1, step) : Push(bad, 1e8, step);
  EXPECT_EQ(InfoOf(good, "bad").outlying, 27);
  EXPECT_EQ(InfoOf(good, "good").outlying, 0);
}

TEST(BadPushTest, NobodyIsNamedForAHardBatchAmongManyThatAreLearned) {
  const LocalServer server;
  const Model a = Open(server, "a", ScalarModel({.quorum = 2}));
  const Model b = Open(server, "b", ScalarModel({.quorum = 2}));
  for (int step = 0; step < 200; ++step) {
    Push(a, step == 0 ? 1 : 1e-4F, step);
    Push(b, step % 50 == 0 ? 3 : 2e-4F, step);
  }
  EXPECT_THAT(Must(a.Info()).warnings, IsEmpty());
}

TEST(BadPushTest, NobodyIsNamedForGradientsThatVanishComeBackOrRiseTogether) {
  const LocalServer server;
  const Model a = Open(server, "a", ScalarModel({.quorum = 2}));
  const Model b = Open(server, "b", ScalarModel({.quorum = 2}));
  int step = 0;
  for (const float size : {1e-6F, 1.F, 1e-3F, 1e-9F, 0.F, 1.F}) {
    for (int i = 0; i < 9; ++i, ++step) {
      Push(a, i % 3 == 2 ? 0 : size, step);
      Push(b, 3 * size, step);
    }
  }
  EXPECT_FALSE(Must(a.Info()).diverging);
  EXPECT_THAT(Must(a.Info()).warnings, IsEmpty());
}

TEST(AgreedTest, AnEditOfABufferOrAnExtraOutlastsThePushesThatWereUnderWay) {
  const LocalServer server;
  ModelSpec spec = VectorModel(kPushSize, {.quorum = 3});
  spec.variables["mean"] = Filled(kPushSize, 0);
  spec.buffers["mean"] = BufferRule::kAverage;
  const Model early = Open(server, "early", spec);
  const Model editor = Open(server, "editor", spec);
  const Model late = Open(server, "late", spec);
  const auto extra = [](const char* data) { return Extras{{"note", {Form{"U8", {1}}, "", data}}}; };
  const auto push = [&](const Model& model, float mean, int step) {
    Must(model.Push({{"w", Filled(kPushSize, 1)}, {"mean", Filled(kPushSize, mean)}}, step,
                    {.extras = extra("p")}));
  };
  for (const Model& model : {early, editor, late}) Must(model.Pull());

  push(early, 1, 0);
  Must(editor.Edit({{"mean", Filled(kPushSize, 50)}}, {.extras = extra("e")}));
  push(late, 2, 0);
  Must(editor.Push({{"w", Filled(kPushSize, 1)}}, 0));

  const Snapshot now = Must(late.Pull());
  EXPECT_TRUE(IsAll(now.variables.at("w"), -1));
  EXPECT_TRUE(IsAll(now.variables.at("mean"), 50));
  EXPECT_EQ(now.news.extras.at("note").data, "e");

  // Those who know of the edit count again: its maker at once, and the others once they have heard.
  push(late, 10, 1);
  push(editor, 20, 1);
  push(early, 1000, 1);
  EXPECT_TRUE(IsAll(Must(late.Pull()).variables.at("mean"), 15));
}

}  // namespace
}  // namespace gradpool::test
