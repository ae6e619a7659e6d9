// Pushes whose gradients stay in a client's memory, or have been rounded to 16 bits.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "tests/model/learner.h"
#include "tests/model/model_fixture.h"

namespace gradpool::test {
namespace {

constexpr int64_t kRows = 40;
constexpr int64_t kDim = 19;

// A client's memory.
class Lender {
 public:
  Bundle Lend(Bundle bundle) {
    for (auto& [name, gradient] : bundle.gradients) {
      auto* slices = std::get_if<IndexedSlices>(&gradient);
      Tensor& values = slices != nullptr ? slices->values : std::get<Tensor>(gradient);
      originals_.push_back(values);
      const Tensor& lent = memory_.emplace_back(values.Clone());
      values = Tensor::Borrow(lent.dtype(), lent.shape(), lent.data(), owner_);
    }
    bundle.is_lent = true;
    return bundle;
  }

  void Scribble(double value) {
    for (Tensor& lent : memory_) {
      const Tensor junk = Tensor::Full(lent.dtype(), lent.shape(), value);
      std::memcpy(lent.mutable_data(), junk.data(), junk.byte_size());
    }
  }

  bool is_untouched() const {
    return std::ranges::equal(memory_, originals_, {}, &Tensor::ToDoubles, &Tensor::ToDoubles);
  }
  int64_t num_held() const { return owner_.use_count() - 1; }

 private:
  std::shared_ptr<const void> owner_ = std::make_shared<int>();
  std::vector<Tensor> memory_;
  std::vector<Tensor> originals_;
};

std::vector<ModelSpec> EveryKindOfModel() {
  std::vector<ModelSpec> specs;
  const Tensor start = Noise({kRows, kDim}, 0);
  for (const std::optional<Optimizer>& optimizer : std::vector<std::optional<Optimizer>>{
           Sgd{.lr = 0.1}, Sgd{.momentum = 0.9}, Adam{}, Adagrad{}, Adagrad{.rowwise = true},
           RmsProp{.momentum = 0.5, .centered = true}, Ftrl{}, std::nullopt}) {
    for (const int variant : {0, 1, 2}) {
      ModelSpec spec = {
          .variables = {{"dense", start}, {"mixed", start}, {"mean", start}, {"last", start}},
          .tables = {{"table", {.dim = kDim}}, {"own", {.dim = kDim, .optimizer = Adagrad{}}}},
          .optimizer = optimizer};
      spec.buffers = {{"mean", BufferRule::kAverage}, {"last", BufferRule::kAssign}};
      if (variant == 1) spec.settings.max_norm = 1;
      spec.deterministic = variant == 2;
      specs.push_back(std::move(spec));
    }
  }
  return specs;
}

// The values are those of `rounded_to`, in a tensor of `dtype`.
Bundle PushOf(int worker, DType rounded_to = DType::kFloat32, DType dtype = DType::kFloat32) {
  const Tensor whole = Noise({kRows, kDim}, worker + 1, rounded_to).Cast(dtype);
  const IndexedSlices slices = {Ids({worker, 7, 30 - worker, 7}), whole.Rows(0, 4)};
  return {.worker = std::to_string(worker),
          .gradients = {{"dense", whole},
                        {"mixed", worker % 2 == 0 ? Gradient(whole) : Gradient(slices)},
                        {"mean", whole},
                        {"last", whole},
                        {"table", slices},
                        {"own", slices}},
          .weight = 1 + 0.3 * worker,
          .is_rounded = dtype != DType::kFloat32};
}

// What a step leaves behind.
struct Outcome {
  std::map<std::string, std::vector<double>> Values() const {
    std::map<std::string, std::vector<double>> all;
    const auto add = [&](const std::string& prefix, const NamedTensors& tensors) {
      for (const auto& [name, value] : tensors) all[prefix + name] = value.ToDoubles();
    };
    add("", state.variables);
    for (const auto& [name, slots] : state.optimizer_state) add(name + ".", slots);
    for (const auto& [name, rows] : state.tables) {
      all[name] = rows.values.ToDoubles();
      add(name + ".", rows.state);
    }
    for (const auto& [name, gradient] : taken) {
      const auto* slices = std::get_if<IndexedSlices>(&gradient);
      all["taken." + name] = (slices ? slices->values : std::get<Tensor>(gradient)).ToDoubles();
    }
    return all;
  }

  ModelState state;
  NamedGradients taken;
};

Outcome End(Learner& learner, std::shared_ptr<Parameters::Ending> ending) {
  NamedGradients taken;
  if (learner.spec->optimizer) {
    learner.parameters.Apply(*ending);
  } else {
    taken = learner.parameters.Reduce(*ending).gradients;
    learner.parameters.Assign({});
  }
  ending.reset();
  return {learner.State(), std::move(taken)};
}

Outcome StepOf(const ModelSpec& spec, std::vector<Bundle> bundles) {
  Learner learner(spec);
  return End(learner,
             learner.parameters.BeginEnding(learner.Sum(std::move(bundles)), learner.update));
}

TEST(LentTest, GivesTheBitsOfFoldingEachAndKeepsNothing) {
  for (const ModelSpec& spec : EveryKindOfModel()) {
    for (const int workers : {1, 4, 20}) {
      Lender lender;
      std::vector<Bundle> plain;
      std::vector<Bundle> lent;
      for (int worker = 0; worker < workers; ++worker) {
        plain.push_back(PushOf(worker));
        lent.push_back(worker == 2 ? PushOf(worker) : lender.Lend(PushOf(worker)));
      }
      const Outcome outcome = StepOf(spec, std::move(lent));
      EXPECT_EQ(lender.num_held(), 0);
      EXPECT_TRUE(lender.is_untouched());
      lender.Scribble(5);
      ASSERT_EQ(outcome.Values(), StepOf(spec, std::move(plain)).Values()) << workers;
    }
  }
}

TEST(LentTest, WaitsUncopiedUntilThereAreManyAndOnlyRowsAreCharged) {
  const Learner learner(EveryKindOfModel().front());
  Lender dense;
  Lender sparse;
  BundleSum sum = learner.kind.NewSum();
  const IndexedSlices slices = {Ids(std::vector<int64_t>(kRows)), Noise({kRows, kDim}, 0)};
  for (int pushes = 1; pushes <= 30; ++pushes) {
    sum.Add(dense.Lend({"a", {{"dense", slices.values}}}), /*closed=*/false);
    sum.Add(sparse.Lend({"a", {{"table", slices}}}), /*closed=*/false);
    EXPECT_EQ(dense.num_held(), pushes < 8 ? pushes : (pushes - 8) % 7);
    EXPECT_EQ(sparse.num_held(), pushes);
    EXPECT_EQ(sum.byte_size() / (pushes * slices.values.byte_size()), 1);
  }
}

TEST(LentTest, ScribblingAfterTheCheckLeavesEverythingStoredFinite) {
  for (const ModelSpec& spec : EveryKindOfModel()) {
    for (const double junk : {std::nan(""), HUGE_VAL, -HUGE_VAL, 3e38}) {
      Learner learner(spec);
      Lender lender;
      BundleSum sum = learner.Sum({lender.Lend(PushOf(0)), lender.Lend(PushOf(1))});
      lender.Scribble(junk);
      const Outcome outcome =
          End(learner, learner.parameters.BeginEnding(std::move(sum), learner.update));
      for (const auto& [name, values] : Outcome{outcome.state}.Values()) {
        ASSERT_TRUE(std::ranges::all_of(values, [](double x) { return std::isfinite(x); }))
            << name << " after " << junk;
      }
    }
  }
}

TEST(LentTest, ScribblingAfterTheNormDoesNotGetPastClipping) {
  Learner learner({.variables = {{"w", Floats({0})}},
                   .tables = {{"t", {.dim = 1, .init = Table::Init::kZeros}}},
                   .optimizer = Sgd{.lr = 1},
                   .settings = {.max_norm = 10}});
  Lender lender;
  const auto ending = learner.parameters.BeginEnding(
      learner.Sum({lender.Lend({"a", {{"w", Floats({3})}, {"t", Column({0}, {4})}}})}),
      learner.update);
  const double norm = std::sqrt(learner.parameters.SquaresOf(*ending));
  lender.Scribble(1e6);
  learner.parameters.Apply(*ending, norm);
  EXPECT_EQ(learner.variable("w").item(), -3);
  EXPECT_EQ(learner.State().tables["t"].values.item(), -4);
}

TEST(RoundedTest, SixteenBitsCountAsTheirFloat32ValuesInAnyMixture) {
  constexpr DType kDTypes[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};
  for (const ModelSpec& spec : EveryKindOfModel()) {
    for (int variant = 0; variant < 6; ++variant) {
      Lender lender;
      std::vector<Bundle> wide;
      std::vector<Bundle> narrow;
      for (int worker = 0; worker < 4; ++worker) {
        const DType dtype = kDTypes[(worker + variant) % 3];
        wide.push_back(PushOf(worker, dtype));
        const Bundle push = PushOf(worker, dtype, dtype);
        narrow.push_back(variant < 3 ? push : lender.Lend(push));
      }
      ASSERT_EQ(StepOf(spec, narrow).Values(), StepOf(spec, wide).Values()) << variant;
    }
  }
}

TEST(RoundedTest, IsRefusedUnlessThePushSaysSo) {
  Bundle push = PushOf(0, DType::kBFloat16, DType::kBFloat16);
  push.is_rounded = false;
  EXPECT_TRUE(Fails(Learner(EveryKindOfModel().front()).kind.CheckType(push),
                    absl::StatusCode::kInvalidArgument, {"bfloat16", "must be float32"}));
}

class LentStepTest : public ModelFixture {
 protected:
  // Each answer notes how many of the lender's tensors the model still holds.
  void LendAndStep(PushRequest request) {
    request.bundle = lender_.Lend(std::move(request.bundle));
    Must(model_->Step(std::move(request),
                      [this](const auto& /*reply*/) { held_.push_back(lender_.num_held()); }));
  }

  Lender lender_;
  std::vector<int64_t> held_;
};

TEST_F(LentStepTest, LetsGoBeforeItAnswers) {
  Create({.quorum = 2});
  LendAndStep(Request("a", 1));
  EXPECT_EQ(lender_.num_held(), 1);
  LendAndStep(Request("b", 3));
  PushRequest stale = Request("c");
  stale.stamp.local_step = 0;
  LendAndStep(std::move(stale));
  EXPECT_THAT(held_, testing::ElementsAre(0, 0, 0));
  EXPECT_EQ(w(), -2);
}

TEST_F(LentStepTest, LetsGoAtALoad) {
  Create({.quorum = 2});
  LendAndStep(Request("a"));
  Load(5, 7);
  EXPECT_THAT(held_, testing::ElementsAre(0));
}

}  // namespace
}  // namespace gradpool::test
