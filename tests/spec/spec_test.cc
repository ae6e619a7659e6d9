#include <cmath>
#include <functional>
#include <limits>

#include "spec/comparison.h"
#include "spec/hyperparameters.h"
#include "spec/validation.h"
#include "tests/support/matchers.h"

namespace gradpool::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

ModelSpec Example() {
  return {.variables = {{"w", Floats({1, 2})}, {"b", Floats({0})}, {"mean", Floats({0})}},
          .tables = {{"words", {.dim = 4}}, {"users", {.dim = 2, .optimizer = Adagrad{}}}},
          .optimizer = Sgd{.lr = 0.1, .weight_decay = 0.5},
          .groups = {{"biases", {{"b"}, {{"weight_decay", 0}}}}},
          .buffers = {{"mean", BufferRule::kAverage}}};
}

struct Fault {
  std::function<void(ModelSpec&)> edit;
  const char* message;
};

TEST(ValidationTest, RefusesEachSenselessSettingByName) {
  using S = ModelSpec;
  using enum Schedule::Decay;
  const Fault kFaults[] = {
      {[](S& s) { s = {}; }, "no variables and no tables"},
      {[](S& s) { s.settings.quorum = 0; }, "quorum is 0, and must be at least 1"},
      {[](S& s) { s.settings = {.quorum = 2, .min_quorum = 3}; }, "min_quorum is 3"},
      {[](S& s) { s.settings.backups = -1; }, "backups is -1"},
      {[](S& s) { s.settings.start_quorum = 0; }, "start_quorum is 0"},
      {[](S& s) { s.settings.deadline = absl::Seconds(-1); }, "deadline is -1s"},
      {[](S& s) { s.settings.lease = absl::ZeroDuration(); }, "lease is 0"},
      {[](S& s) { s.settings.max_staleness = -1; }, "max_staleness is -1"},
      {[](S& s) { s.settings.staleness_discount = NAN; }, "staleness_discount is nan"},
      {[](S& s) { s.settings.max_norm = 0; }, "max_norm is 0"},
      {[](S& s) { s.optimizer = Sgd{.lr = -1}; }, "lr is -1, and must be at least 0"},
      {[](S& s) { s.optimizer = Sgd{.lr = NAN}; }, "lr is nan"},
      {[](S& s) { s.optimizer = Sgd{.nesterov = true}; }, "nesterov needs a momentum"},
      {[](S& s) { s.optimizer = Adam{.beta2 = 1}; }, "beta2 is 1"},
      {[](S& s) { s.optimizer->hyperparameters["eps"] = 1; }, "SGD has no hyperparameter \"eps\""},
      {[](S& s) { s.optimizer->kind = static_cast<Optimizer::Kind>(0); }, "kind is 0"},
      {[](S& s) { s.optimizer->schedule = {.decay = kCosine}; }, "decay_steps is 0"},
      {[](S& s) { s.optimizer->schedule = {0, kStep, 5, 0}; }, "factor is 0"},
      {[](S& s) { s.optimizer->schedule = {.decay_steps = 5}; }, "no decay"},
      {[](S& s) { s.optimizer.reset(); }, "no optimizer for \"biases\""},
      {[](S& s) { s.variables[""] = Floats({1}); }, "a variable's name must be 1 to 1024"},
      {[](S& s) { s.variables[std::string(1025, 'n')] = Floats({1}); }, "must be 1 to 1024"},
      {[](S& s) { s.variables["\xff"] = Floats({1}); }, "UTF-8"},
      {[](S& s) { s.variables["w"] = Floats({kInfinity}); }, "variable \"w\": its initial"},
      {[](S& s) { s.variables["w"] = Ids({1}); }, "variable \"w\": it is int64"},
      {[](S& s) { s.variables["mean"] = Ids({1}); }, "the rule assign"},
      {[](S& s) { s.buffers["x"] = BufferRule::kAssign; }, "buffer \"x\" is not a variable"},
      {[](S& s) { s.tables["w"].dim = 1; }, "both a table and a variable"},
      {[](S& s) { s.groups["words"]; }, "both a table and a group"},
      {[](S& s) { s.tables["words"].dim = 0; }, "table \"words\": dim is 0"},
      {[](S& s) { s.tables["words"].dtype = DType::kBool; }, "dtype is bool"},
      {[](S& s) { s.tables["words"].admit_after = 0; }, "admit_after is 0"},
      {[](S& s) { s.tables["words"].evict_after = 0; }, "evict_after is 0"},
      {[](S& s) { s.tables["words"].max_rows = 0; }, "max_rows is 0"},
      {[](S& s) { s.tables["users"].optimizer = Ftrl{.lr_power = 1}; }, "\"users\": lr_power"},
      {[](S& s) { s.groups["g"].variables = {"x"}; }, "no variable or table \"x\""},
      {[](S& s) { s.groups["g"].variables = {"b"}; }, "in group \"biases\" already"},
      {[](S& s) { s.groups["g"].variables = {"mean"}; }, "is a buffer"},
      {[](S& s) { s.groups["g"].variables = {"users"}; }, "its own optimizer"},
      {[](S& s) { s.groups["g"].hyperparameters["lr"] = -2; }, "group \"g\": lr is -2"},
  };
  for (const Fault& fault : kFaults) {
    ModelSpec spec = Example();
    fault.edit(spec);
    EXPECT_TRUE(Fails(Validate(spec), kInvalid, {fault.message}));
  }
}

TEST(ValidationTest, AcceptsOutlinesEmptyGroupsAndInfiniteBuffers) {
  ModelSpec spec = Example();
  spec.variables["w"] = Tensor::Outline(DType::kFloat16, {3, 4});
  spec.variables["mean"] = Floats({-kInfinity});
  spec.groups["empty"];
  EXPECT_EQ(Validate(spec), absl::OkStatus());
}

TEST(ValidationTest, AnAccumulatorHoldsFloatsOfAPossibleShape) {
  EXPECT_EQ(Validate(AccumulatorSpec{.shape = {INT64_MAX, kUnknownDim, 8}}), absl::OkStatus());
  EXPECT_TRUE(Fails(Validate(AccumulatorSpec{.dtype = DType::kInt32}), kInvalid, {"int32"}));
  EXPECT_TRUE(Fails(Validate(AccumulatorSpec{.shape = {-2}}), kInvalid, {"[-2]"}));
  EXPECT_TRUE(Fails(Validate(AccumulatorSpec{.shape = {1, INT64_MAX}}), kInvalid, {"overflows"}));
}

TEST(HyperparametersTest, GroupsInheritWhatTheyDoNotOverride) {
  ModelSpec spec = Example();
  const HyperparametersByGroup values = Must(ChangeHyperparameters(
      spec, HyperparametersOf(spec), {{"", {{"lr", 2}, {"weight_decay", 3}}}}));

  EXPECT_EQ(OptimizerOf(spec, values, "biases"), Sgd{.lr = 2});
  EXPECT_EQ(OptimizerOf(spec, values, "users"), Adagrad{});
  PutHyperparameters(values, spec);
  EXPECT_EQ(HyperparametersOf(spec), values);
}

TEST(HyperparametersTest, RefusesChangesThatMakeNoSense) {
  const ModelSpec spec = Example();
  const auto change = [&](const HyperparametersByGroup& changes) {
    return ChangeHyperparameters(spec, HyperparametersOf(spec), changes);
  };
  EXPECT_TRUE(Fails(change({{"words", {{"lr", 1}}}}), kInvalid, {"\"words\"", "\"biases\""}));
  EXPECT_TRUE(Fails(change({{"", {{"rate", 1}}}}), kInvalid, {"\"rate\"", "lr"}));
  EXPECT_TRUE(Fails(change({{"biases", {{"lr", -1}}}}), kInvalid, {"group \"biases\"", "lr"}));
  EXPECT_TRUE(Fails(change({{"users", {{"rowwise", 1}}}}), kInvalid, {"fixed at creation"}));
  EXPECT_TRUE(Fails(change({{"", {{"momentum", 0.9}}}}), kInvalid, {"a table has momentum"}));
  EXPECT_TRUE(change({{"biases", {{"momentum", 0.9}}}, {"users", {{"rowwise", 0}}}}).ok());
}

TEST(ScheduleTest, WarmsUpAndThenDecays) {
  const auto factors = [](const Schedule& schedule) {
    std::vector<float> result(7);
    for (size_t step = 0; step < result.size(); ++step) {
      result[step] = ScheduleFactor(schedule, step);
    }
    return result;
  };
  using enum Schedule::Decay;
  EXPECT_THAT(factors({.warmup_steps = 4}), ElementsAre(0.25, 0.5, 0.75, 1, 1, 1, 1));
  EXPECT_THAT(factors({2, kStep, 2, 0.5}), ElementsAre(0.5, 1, 1, 1, 0.5, 0.5, 0.25));
  EXPECT_THAT(factors({2, kCosine, 2, 0.5}), ElementsAre(0.5, 1, 1, 0.75, 0.5, 0.5, 0.5));
}

TEST(JoinTest, AnotherStructureIsAnErrorThatShowsBoth) {
  using S = ModelSpec;
  const Fault kFaults[] = {
      {[](S& s) { s.variables["w"] = Floats({1}); }, "float32[2] on the server, but float32[1]"},
      {[](S& s) { s.variables.erase("w"); }, "\"w\" is float32[2] on the server, but absent"},
      {[](S& s) { s.optimizer = Adam{}; }, "SGD on the server, but Adam"},
      {[](S& s) { s.tables["words"].dim = 5; }, "dim 4 on the server, but float32 of dim 5"},
      {[](S& s) { s.tables["users"].optimizer = Ftrl{}; }, "its own FTRL"},
      {[](S& s) { s.buffers.clear(); }, "averaged buffer"},
      {[](S& s) { s.groups["biases"].variables = {"w"}; }, "the group of \"b\""},
  };
  for (const Fault& fault : kFaults) {
    ModelSpec wanted = Example();
    fault.edit(wanted);
    EXPECT_TRUE(Fails(CheckJoin(Example(), wanted), kInvalid, {fault.message}));
  }
  EXPECT_TRUE(Fails(CheckJoin(AccumulatorSpec{}, {.shape = {kUnknownDim, 3}}), kInvalid,
                    {"any on the server, but [?, 3]"}));
}

TEST(JoinTest, OtherSettingsAreWarnings) {
  ModelSpec wanted = Example();
  wanted.variables["w"] = Floats({7, 8});
  wanted.optimizer->hyperparameters.erase("momentum");
  EXPECT_THAT(Must(CheckJoin(Example(), wanted)), IsEmpty());

  wanted.optimizer->hyperparameters["lr"] = 0.2;
  wanted.settings.quorum = 3;
  EXPECT_THAT(Must(CheckJoin(Example(), wanted)),
              ElementsAre(HasSubstr("lr is 0.1 on the server, but 0.2"),
                          HasSubstr("quorum is live on the server, but 3")));
}

TEST(SettingsTest, MergeTakesOnlyTheNamedFields) {
  const Settings edited = {.backups = 2, .max_staleness = std::nullopt};
  const std::vector<std::string> names = ChangedSettings({}, edited);
  EXPECT_THAT(names, ElementsAre("backups", "max_staleness"));
  EXPECT_EQ(Must(MergeSettings({.min_quorum = 5}, edited, names)),
            (Settings{.backups = 2, .min_quorum = 5, .max_staleness = std::nullopt}));
  EXPECT_TRUE(Fails(MergeSettings({}, {}, {"backup"}), kInvalid, {"\"backup\"", "backups"}));
  EXPECT_TRUE(Fails(MergeSettings({.min_quorum = 5}, {.quorum = 2}, {"quorum"}), kInvalid));
}

}  // namespace
}  // namespace gradpool::test
