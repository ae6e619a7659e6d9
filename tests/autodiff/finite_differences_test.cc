// Every gradient against central differences: eager and traced, to the third order.
#include <random>
#include <set>

#include "tests/autodiff/support.h"

namespace gradpool::autodiff {
namespace {

struct Example {
  const char* name;
  std::vector<Shape> inputs;  // Filled with numbers from 0.5 to 1.5.
  std::function<Value(ValueSpan)> function;
};

Value Loop(int64_t iterations, ValueSpan initial,
           const std::function<Values(const Value& i, ValueSpan)>& body) {
  Values variables = {Index(0)};
  variables.insert(variables.end(), initial.begin(), initial.end());
  return While(
      initial[0].context(), [&](ValueSpan v) { return v[0] < static_cast<double>(iterations); },
      [&](ValueSpan v) {
        Values next = body(v[0], v.subspan(1));
        next.insert(next.begin(), v[0] + 1);
        return next;
      },
      variables)[1];
}

Value GatherInNestedLoops(ValueSpan x) {
  return Loop(2, {x[0]}, [&](const Value& i, ValueSpan outer) -> Values {
    return {Loop(2, outer, [&](const Value& j, ValueSpan inner) -> Values {
      return {Tanh(inner[0] * Gather(x[1], i + j))};
    })};
  });
}

Value SlicesAsLoopVariable(ValueSpan x) {
  const auto body = [&](const Value& i, ValueSpan v) -> Values {
    const Value rows = Tanh(Sum(ValuesOf(v[1]), {0}) * v[0]);
    return {v[0] * rows, MakeSlices(rows, i, x[1])};
  };
  return Loop(3, {x[0], ToSlices(x[1])}, body);
}

Value Branches(ValueSpan x) {
  const Branch sparse = [&]() -> Values { return {Sum(Square(Gather(x[0], Ids({1, 1}))))}; };
  const Branch dense = [&]() -> Values { return {Sum(Exp(x[0]) * x[1])}; };
  const Branch nested = [&] { return If(Sum(x[1]) > 0, dense, sparse); };
  return Case(Cast(Sum(x[1]) > 0, DType::kInt32), {sparse, nested})[0] *
         If(Sum(x[1]) > 0, sparse, dense)[0];
}

Value CallTwice(ValueSpan x) {
  const Type vector{DType::kFloat64, {2}};
  const Function f = Trace("f", {vector, vector}, [](Context&, ValueSpan p) -> Values {
    return {Tanh(p[0] * Square(p[1])), Exp(p[0])};
  });
  Context& context = x[0].context();
  return Call(context, f, Call(context, f, {x[0], x[0]}))[0];
}

// The second sequence's query sees no key.
Value MaskedAttention(ValueSpan x) {
  const Tensor mask = Tensor::Of<bool>({2, 1, 3}, {true, false, true, false, false, false});
  return Attention(x[0], x[1], x[1], {.mask = mask, .scale = 2});
}

// With a key that is the same eagerly and traced.
Value DropoutWithKey(const Value& x, const Value& number) {
  Random random(Dimension(x, 0) + number);
  return Dropout(x, 0.3, random);
}

Value DropoutInLoop(ValueSpan x) {
  return Loop(2, x, [&](const Value& i, ValueSpan v) -> Values {
    return {Tanh(DropoutWithKey(v[0], i) + x[0])};
  });
}

std::vector<Example> Examples() {
  using X = ValueSpan;
  using enum Padding;
  return {
      {"Neg", {{3}}, [](X x) { return -x[0]; }},
      {"Abs", {{5}}, [](X x) { return Abs(x[0] - 1); }},
      {"Square", {{3}}, [](X x) { return Square(x[0]); }},
      {"Sqrt", {{3}}, [](X x) { return Sqrt(x[0]); }},
      {"Exp", {{3}}, [](X x) { return Exp(x[0]); }},
      {"Log", {{3}}, [](X x) { return Log(x[0]); }},
      {"Erf", {{3}}, [](X x) { return Erf(x[0]); }},
      {"Tanh", {{3}}, [](X x) { return Tanh(x[0]); }},
      {"Sigmoid", {{3}}, [](X x) { return Sigmoid(x[0]); }},
      {"Softplus", {{3}}, [](X x) { return Softplus(x[0] - 1); }},
      {"Relu", {{5}}, [](X x) { return Relu(x[0] - 1); }},
      {"Gelu", {{3}}, [](X x) { return Gelu(x[0] - 1); }},
      {"GeluApproximate", {{3}}, [](X x) { return Gelu(x[0] - 1, true); }},
      {"Add", {{2, 1}, {3}}, [](X x) { return x[0] + x[1]; }},
      {"Sub", {{}, {2, 2}}, [](X x) { return x[0] - x[1]; }},
      {"Mul", {{2, 1, 2}, {2, 1}}, [](X x) { return x[0] * x[1]; }},
      {"Div", {{2, 1}, {2}}, [](X x) { return x[0] / x[1]; }},
      {"Pow", {{2, 1}, {2}}, [](X x) { return Pow(x[0], x[1]); }},
      {"Maximum", {{2, 1}, {3}}, [](X x) { return Maximum(x[0], x[1]); }},
      {"Minimum", {{2, 1}, {3}}, [](X x) { return Minimum(x[0], x[1]); }},
      {"Select", {{2, 1}, {3}}, [](X x) { return Select(x[0] < x[1], x[0], x[1]); }},
      {"AddN", {{2}, {2}}, [](X x) { return AddN({x[0], x[1], x[0]}); }},
      {"MatMul", {{2, 3}, {3, 1}}, [](X x) { return MatMul(x[0], x[1]); }},
      {"MatMulTransposed", {{3, 2}, {1, 3}}, [](X x) { return MatMul(x[0], x[1], {true, true}); }},
      {"BatchMatMul",
       {{2, 1, 1, 2}, {2, 2, 2}},
       [](X x) { return BatchMatMul(x[0], x[1], {.b = true}); }},
      {"Sum", {{2, 2, 2}}, [](X x) { return Sum(x[0], {0, -1}); }},
      {"Mean", {{2, 3}}, [](X x) { return Mean(x[0], {1}, true) + Mean(x[0]); }},
      {"Max", {{2, 3}}, [](X x) { return Max(x[0], {0}) + Max(x[0]); }},
      {"IdentityAndCast", {{2}}, [](X x) { return Cast(Identity(x[0]), DType::kFloat64); }},
      {"Reshape", {{2, 3}}, [](X x) { return Reshape(x[0], {3, -1}); }},
      {"Transpose", {{2, 1, 3}}, [](X x) { return Transpose(x[0], {2, 0, 1}); }},
      {"Concat", {{2, 1}, {2, 2}}, [](X x) { return Concat(x, -1); }},
      {"Split", {{2, 3}}, [](X x) { return Split(x[0], 1, 3)[1]; }},
      {"Slice", {{2, 3}}, [](X x) { return Slice(x[0], {0, 1}, {1, -1}); }},
      {"Gather", {{3, 2}}, [](X x) { return Gather(x[0], Ids({2, 0, 2})); }},
      {"GatherAndDense", {{3}}, [](X x) { return Gather(x[0], Index(1)) * x[0]; }},
      {"SegmentSum", {{3, 2}}, [](X x) { return UnsortedSegmentSum(x[0], Ids({1, -1, 1}), 2); }},
      {"MakeSlices",
       {{2, 2}, {3, 2}},
       [](X x) { return MakeSlices(x[0], Ids({2, 2}), x[1]) * ValuesOf(ToSlices(x[1])); }},
      {"Softmax", {{2, 3}}, [](X x) { return Softmax(x[0]); }},
      {"LogSoftmax", {{2, 3}}, [](X x) { return LogSoftmax(x[0]); }},
      {"SoftmaxCrossEntropy",
       {{2, 3}},
       [](X x) { return SparseSoftmaxCrossEntropyWithLogits(x[0], Ids({2, 0})); }},
      {"SigmoidCrossEntropy",
       {{3}, {3}},
       [](X x) { return SigmoidCrossEntropyWithLogits(x[0] - 1, x[1]); }},
      {"Conv2DSame",
       {{1, 3, 2, 2}, {2, 2, 2, 1}},
       [](X x) { return Conv2D(x[0] - 1, x[1], {2, 1}, kSame); }},
      {"Conv2DValid",
       {{2, 2, 3, 1}, {1, 2, 1, 2}},
       [](X x) { return Conv2D(x[0] - 1, x[1], {1, 1}, kValid); }},
      {"MaxPool", {{1, 3, 3, 2}}, [](X x) { return MaxPool(x[0], {2, 2}, {1, 2}, kSame); }},
      {"Linear", {{2, 1, 2}, {2, 2}, {2}}, [](X x) { return Linear(x[0] - 1, x[1], x[2]); }},
      {"LayerNorm", {{2, 3}, {3}, {3}}, [](X x) { return LayerNorm(x[0], x[1], x[2], 0.1); }},
      {"RmsNorm", {{2, 2}, {2}}, [](X x) { return RmsNorm(x[0], x[1]); }},
      {"CausalAttention",
       {{2, 2}, {2, 2}},
       [](X x) { return Attention(x[0], x[0], x[1], {.heads = 2, .causal = true}); }},
      {"MaskedAttention", {{2, 1, 1}, {2, 3, 1}}, MaskedAttention},
      {"Dropout", {{6}}, [](X x) { return DropoutWithKey(x[0], Index(0)); }},
      {"DropoutInWhile", {{4}}, DropoutInLoop},
      {"TopK", {{2, 3}}, [](X x) { return TopK(x[0], 2).values; }},
      {"TakeAlong", {{3}}, [](X x) { return TakeAlong(x[0], Ids({2, 0, 2})); }},
      {"CumSum", {{2, 3}}, [](X x) { return CumSum(x[0]); }},
      {"Call", {{2}}, CallTwice},
      {"IfAndCase", {{2}, {}}, Branches},
      {"NestedWhile", {{2}, {3, 2}}, GatherInNestedLoops},
      {"WhileOfSlices", {{2}, {3, 2}}, SlicesAsLoopVariable},
  };
}

std::vector<Tensor> InputsOf(const Example& example) {
  std::mt19937 random(1);
  std::vector<Tensor> inputs;
  for (const Shape& shape : example.inputs) {
    inputs.push_back(Tensor::Uninitialized(DType::kFloat64, shape));
    for (double& value : inputs.back().mutable_values<double>()) {
      value = 0.5 + static_cast<double>(random()) * 0x1p-32;
    }
  }
  return inputs;
}

// A scalar to which each element matters differently, and not linearly, so that the gradient that
// flows into an op depends on the inputs too.
Value Score(const Value& y) { return Sum(Sqrt(1 + Square(y + 0.25))); }

// The score of the example, or for a higher order that of the gradients of the order below.
Program Objective(const Example& example, int order) {
  if (order == 1)
    return [&](Context&, ValueSpan x) -> Values { return {Score(example.function(x))}; };
  return [lower = WithGradients(Objective(example, order - 1))](Context& context, ValueSpan x) {
    const Values results = lower(context, x);
    Values scores;
    for (const Value& gradient : ValueSpan(results).subspan(1)) scores.push_back(Score(gradient));
    return Values{AddN(scores)};
  };
}

double CentralDifference(const Program& objective, std::vector<Tensor> inputs, size_t input,
                         int64_t element) {
  constexpr double kStep = 1e-6;
  const auto at = [&, original = inputs[input]](double offset) {
    inputs[input] = original.Clone();
    inputs[input].mutable_values<double>()[element] += offset;
    return RunEagerly(objective, inputs)[0].item();
  };
  return (at(kStep) - at(-kStep)) / (2 * kStep);
}

class FiniteDifferencesTest : public testing::TestWithParam<Example> {};

void PrintTo(const Example& example, std::ostream* out) { *out << example.name; }

TEST_P(FiniteDifferencesTest, AgreeWithTheGradients) {
  const std::vector<Tensor> inputs = InputsOf(GetParam());
  for (int order = 1; order <= 3; ++order) {
    const Program objective = Objective(GetParam(), order);
    const Values eager = RunEagerly(WithGradients(objective), inputs);
    const Values traced = RunTraced(WithGradients(objective), inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      for (int64_t element = 0; element < inputs[i].size(); ++element) {
        SCOPED_TRACE(testing::Message()
                     << "order " << order << ", input " << i << ", element " << element);
        const double expected = CentralDifference(objective, inputs, i, element);
        const double tolerance = 1e-6 * (1 + std::abs(expected) + eager[0].item());
        EXPECT_NEAR(Elements(eager[i + 1])[element], expected, tolerance) << "eager";
        EXPECT_NEAR(Elements(traced[i + 1])[element], expected, tolerance) << "traced";
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Ops, FiniteDifferencesTest, testing::ValuesIn(Examples()),
                         testing::PrintToStringParamName());

// The last order differentiates every op that the order before it runs, so a new op fails here
// until an example reaches it.
TEST(FiniteDifferencesCoverageTest, ExamplesReachEveryOpThatHasAGradient) {
  std::set<std::string> covered = {
      // No gradient passes through these.
      "Const", "Dimension", "EmptySlicesLike", "Equal", "Greater", "IndicesOf", "Less",
      "OneHotLike", "OnesLike", "Outline", "Placeholder", "Sign", "StopGradient", "ZerosLike",
      "ArgMax", "Categorical", "GreaterEqual", "NotEqual", "RandomNormalLike", "RandomUniformLike",
      "RunCount",
      // These are only inside loops, whose gradients have tests of their own.
      "Recall", "Remember"};
  for (const Example& example : Examples()) {
    TracingContext context;
    RunTracedIn(context, Objective(example, 3), InputsOf(example));
    for (const auto& node : context.graph().nodes()) covered.insert(node.op);
  }
  for (const std::string& op : RegisteredOps()) {
    EXPECT_TRUE(covered.contains(op) || op.starts_with("Test")) << op;
  }
}

}  // namespace
}  // namespace gradpool::autodiff
