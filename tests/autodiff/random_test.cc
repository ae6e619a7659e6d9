// The random ops: their distributions, and when they draw anew.
#include <limits>
#include <set>

#include "tests/autodiff/support.h"

namespace gradpool::autodiff {
namespace {

// So many that two masks never agree by chance.
Tensor ManyOnes(int64_t count = 101) { return Tensor::Full(DType::kFloat64, {count}, 1); }

TEST(RandomTest, DrawsHaveTheirDistributions) {
  constexpr int64_t kCount = 40001;
  constexpr double kFourSigma = 4.0 / 200;  // For a mean of draws whose variance is 1.
  EagerContext context;
  Random random(1);
  const auto share = [](const Value& bools) { return Mean(Cast(bools, DType::kFloat64)).item(); };

  const Value uniform = RandomUniform(context, {kCount}, random);
  EXPECT_EQ(share(uniform >= 0), 1);
  EXPECT_EQ(share(uniform < 1), 1);
  EXPECT_NEAR(share(uniform < 0.3), 0.3, kFourSigma / 2);

  const Value normal = RandomNormal(context, {kCount}, random, DType::kFloat64);
  EXPECT_NEAR(Mean(normal).item(), 0, kFourSigma);
  EXPECT_NEAR(Mean(Square(normal)).item(), 1, kFourSigma * 1.5);
  EXPECT_NEAR(share(normal > 1), 0.1587, kFourSigma / 2);

  const Value dropped = Dropout(ManyOnes(kCount), 0.2, random);
  EXPECT_THAT(Elements(dropped), testing::Each(testing::AnyOf(0, 1.25)));
  EXPECT_NEAR(share(dropped == 0), 0.2, kFourSigma / 2);
  const Value neighbours = Slice(dropped, {0}, {kCount - 1}) + Slice(dropped, {1}, {-1});
  EXPECT_NEAR(share(neighbours == 0), 0.04, kFourSigma / 4);

  const Value logits = Log(Numbers({0, 1, 0, 3, 0})) + Reshape(ManyOnes(kCount), {-1, 1});
  const Value classes = Categorical(logits, random);
  EXPECT_NEAR(share(classes == 1), 0.25, kFourSigma / 2);
  EXPECT_DOUBLE_EQ(share(classes == 1) + share(classes == 3), 1);
}

TEST(RandomTest, RatesOfZeroAndOneKeepAllAndNothing) {
  Random random(1);
  EXPECT_THAT(Elements(Dropout(ManyOnes(), 0, random)), testing::Each(1));
  EXPECT_THAT(Elements(Dropout(ManyOnes(), 1, random)), testing::Each(0));
}

TEST(RandomTest, BadInputIsAnError) {
  constexpr double kEndless = std::numeric_limits<double>::infinity();
  EagerContext context;
  Random random(1);
  EXPECT_TRUE(Throws([&] { Dropout(ManyOnes(), 1.5, random); }, {"the rate is 1.5"}));
  EXPECT_TRUE(Throws([&] { Dropout(ManyOnes(), std::nan(""), random); }, {"expected 0 to 1"}));
  EXPECT_TRUE(Throws([] { Random{Number(1)}; }, {"the key is float64[], expected int64[]"}));
  EXPECT_TRUE(Throws([&] { RandomNormal(context, {-1}, random); }, {"negative dimension"}));
  EXPECT_TRUE(Throws([&] { Categorical(Numbers({}), random); }, {"no classes"}));
  for (const double bad : {std::nan(""), kEndless, -kEndless}) {
    EXPECT_TRUE(Throws([&] { Categorical(Numbers({bad, -kEndless}), random); }, {"row 0"}));
  }
}

TEST(RandomTest, EachStepDrawsAnewAndASeedRepeatsThem) {
  const NamedTensors weights = {{"w", ManyOnes()}};
  const auto masks = [&](uint64_t seed, bool is_traced) {
    Random random(seed);
    const auto loss = [&](const Weights& w, ValueSpan = {}) {
      return Sum(Dropout(w["w"], 0.5, random));
    };
    const TracedLoss traced = Must(TracedLoss::Create(TypesOf(weights), {}, loss));
    std::set<Doubles> found;
    for (int step = 0; step < 3; ++step) {
      const auto [value, gradients] = Must(is_traced ? traced.ValueAndGradients(weights, {})
                                                     : ValueAndGradients(weights, loss));
      EXPECT_EQ(Sum(AsValue(gradients.at("w"))).item(), value);
      found.insert(Elements(AsValue(gradients.at("w"))));
    }
    return found;
  };
  for (const bool is_traced : {false, true}) {
    std::set<Doubles> found = masks(1, is_traced);
    EXPECT_EQ(found, masks(1, is_traced));
    found.merge(masks(2, is_traced));
    EXPECT_EQ(found.size(), 6);
  }
}

TEST(RandomTest, ADrawOnAConstantIsNotFrozenInATrace) {
  Random random(1);
  const NamedTensors weights = {{"w", ManyOnes()}};
  const TracedLoss traced =
      Must(TracedLoss::Create(TypesOf(weights), {}, [&](const Weights& w, ValueSpan) {
        return Sum(w["w"] * RandomNormalLike(ManyOnes(), random));
      }));
  EXPECT_NE(Must(traced.ValueAndGradients(weights, {})).loss,
            Must(traced.ValueAndGradients(weights, {})).loss);

  const auto mask = [&] { return Dropout(ManyOnes(), 0.5, random); };
  EXPECT_TRUE(Throws([&] { Trace("f", {}, [&](Context&, ValueSpan) { return Values{mask()}; }); },
                     {"same random numbers"}));

  TracingContext context;
  const auto add = [&](ValueSpan v) { return Values{v[0] + 1, v[1] + mask()}; };
  const Value sum =
      While(context, [](ValueSpan v) { return v[0] < 2; }, add, {Index(0), ManyOnes()})[1];
  EXPECT_THAT(Elements(Fetch(context, {sum})[0]), testing::Contains(3));
  EXPECT_FALSE(mask().is_symbolic());
}

TEST(RandomTest, AStoredGraphDrawsAnewAtEachRunUnlessItsCountIsFed) {
  TracingContext context;
  Random random(1);
  const std::string noise = context.NameOf(RandomNormal(context, {4}, random));
  const Graph graph = Must(Graph::Parse(Must(context.graph().Serialize())));
  const auto run = [&](const NamedGradients& feeds) {
    return Elements(AsValue(Must(graph.Run(feeds, {noise}))[0]));
  };
  const Doubles first = run({});
  EXPECT_NE(run({}), first);
  EXPECT_EQ(run({{"RunCount", Index(0)}}), first);
}

TEST(RandomTest, AKeyGivesTheSameDrawsEagerlyAndTraced) {
  const Program program = [](Context&, ValueSpan x) -> Values {
    Random random(x[1]);
    return {Dropout(x[0], 0.5, random) + RandomUniformLike(x[0], random)};
  };
  const Doubles eager = Elements(RunEagerly(program, {ManyOnes(), Index(5)})[0]);
  EXPECT_EQ(Elements(RunTraced(program, {ManyOnes(), Index(5)})[0]), eager);
  EXPECT_NE(Elements(RunTraced(program, {ManyOnes(), Index(6)})[0]), eager);
}

// Iteration i adds the mask times 2^i, so an element's bits tell all the masks that it had. The sum
// is linear in x, so at ones it is its own gradient, if the way back sees the same masks.
TEST(RandomTest, EachIterationDrawsAnewAndItsGradientSeesThatDraw) {
  for (const bool from_key : {false, true}) {
    const Program program = [&](Context& context, ValueSpan x) -> Values {
      Random random = from_key ? Random(x[1]) : Random(1);
      const auto twice = [&](const std::function<Values(ValueSpan)>& body, ValueSpan state) {
        const auto step = [&](ValueSpan v) {
          Values next = body(v);
          next.push_back(v[2] + 1);
          return next;
        };
        const Values last = While(context, [](ValueSpan v) { return v[2] < 2; }, step,
                                  {state[0], state[1], Index(0)});
        return Values{last[0], last[1]};
      };
      const auto add = [&](ValueSpan v) -> Values {
        const Branch drop = [&] { return Values{Dropout(x[0], 0.5, random) / 2}; };
        const Branch keep = [&] { return Values{x[0]}; };
        return {v[0] + v[1] * If(v[1] > 0, drop, keep)[0], v[1] * 2};
      };
      return {twice([&](ValueSpan v) { return twice(add, v); }, {ZerosLike(x[0]), Number(1)})[0]};
    };
    for (const auto run : {RunEagerly, RunTraced}) {
      const Values results = run(WithGradients(program), {ManyOnes(500), Index(3)});
      const Doubles sums = Elements(results[0]);
      EXPECT_EQ(std::set(sums.begin(), sums.end()).size(), 16);
      EXPECT_EQ(Elements(results[1]), sums);
    }
  }
}

TEST(RandomTest, ALoopsConditionCanDraw) {
  const Program program = [](Context& context, ValueSpan) {
    Random random(1);
    const auto goes_on = [&](ValueSpan v) {
      return Select(v[0] < 1000, RandomUniform(context, {}, random) > 0.1, v[0] < 0);
    };
    return While(context, goes_on, [](ValueSpan v) { return Values{v[0] + 1}; }, {Index(0)});
  };
  TracingContext context;
  const Values loop = program(context, {});
  double iterations = 0;
  for (int run = 0; run < 50; ++run) iterations += Fetch(context, loop)[0].item();
  EXPECT_NEAR(iterations / 50, 9, 5);
}

TEST(RandomTest, AFunctionMustBeGivenAKey) {
  const Type vector{DType::kFloat64, {kUnknownDim}};
  const auto frozen = [](Context&, ValueSpan x) {
    Random random(1);
    return Values{Dropout(x[0], 0.5, random)};
  };
  EXPECT_TRUE(Throws([&] { Trace("f", {vector}, frozen); }, {"same random numbers", "a key"}));

  const Function drop = Trace("f", {vector, {DType::kInt64, Shape{}}}, [](Context&, ValueSpan x) {
    Random random(x[1]);
    return Values{Dropout(x[0], 0.5, random)};
  });
  const Program program = [&](Context& context, ValueSpan x) -> Values {
    Random random(1);
    const Value first = Call(context, drop, {x[0], random.NextKey(context)})[0];
    return {first - Call(context, drop, {x[0], random.NextKey(context)})[0]};
  };
  for (const auto run : {RunEagerly, RunTraced}) {
    const Values results = run(WithGradients(program), {ManyOnes()});
    EXPECT_EQ(Max(results[0]).item(), 2);
    EXPECT_EQ(Elements(results[1]), Elements(results[0]));
  }
}

}  // namespace
}  // namespace gradpool::autodiff
