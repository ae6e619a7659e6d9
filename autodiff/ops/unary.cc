// Functions of one element.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "autodiff/builtin_ops.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"
#include "autodiff/ops/vector_math.h"

namespace gradpool::autodiff {
namespace {

// An op whose kernel is `block(in, out, count)`, at `cost` for each element.
template <Accept kAccept, typename Block>
Op Blockwise(const char* name, int64_t cost, Block block, const GradientFactory& gradient) {
  const auto kernel = [=](const OpCall& call, Outputs out) {
    VisitAccepted<kAccept>(out[0].dtype(), [&]<typename T>(T) {
      const T* x = Elements<T>(call.inputs[0]);
      ParallelFor(out[0].size(), cost, [&](int64_t begin, int64_t end) {
        block(x + begin, Elements<T>(out[0]) + begin, end - begin);
      });
    });
  };
  return {.name = name, .infer = InferAsInput<kAccept>, .kernel = kernel, .gradient = gradient};
}

template <Accept kAccept = Accept::kFloats, typename Function>
Op Elementwise(const char* name, Function function, const GradientFactory& gradient) {
  const auto block = [function]<typename T>(const T* in, T* out, int64_t count) {
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<T>(function(in[i]));
  };
  return Blockwise<kAccept>(name, 1, block, gradient);
}

// A gradient that is a formula of dy and of the input x, or of the output y.
template <Value (*kFormula)(const Value& dy, const Value& x)>
GradientFactory FromInput() {
  return Rule(kKeepInputs, [](const Backward& b) -> Values { return {kFormula(b.dy(), b.x())}; });
}

template <Value (*kFormula)(const Value& dy, const Value& y)>
GradientFactory FromOutput() {
  return Rule(kKeepOutputs, [](const Backward& b) -> Values { return {kFormula(b.dy(), b.y())}; });
}

Value AbsGrad(const Value& dy, const Value& x) { return dy * Sign(x); }
Value SquareGrad(const Value& dy, const Value& x) { return dy * (x + x); }
Value SqrtGrad(const Value& dy, const Value& y) { return dy / (y + y); }
Value SoftplusGrad(const Value& dy, const Value& x) { return dy * Sigmoid(x); }

Value ErfGrad(const Value& dy, const Value& x) {
  return dy * (2 * std::numbers::inv_sqrtpi * Exp(-Square(x)));
}

Types InferGelu(const OpCall& call) {
  call.attributes.Get<bool>("approximate");
  return InferAsInput<Accept::kFloats>(call);
}

void GeluKernel(const OpCall& call, Outputs out) {
  const bool approximate = call.attributes.Get<bool>("approximate");
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    const T* x = Elements<T>(call.inputs[0]);
    ParallelFor(out[0].size(), kExpCost, [&](int64_t begin, int64_t end) {
      Vectorized<T>().gelu(approximate, x + begin, Elements<T>(out[0]) + begin, end - begin);
    });
  });
}

Values GeluGradient(const Backward& b) {
  return {Apply("GeluGrad", {b.dy(), b.x()}, b.attributes)};
}

Types InferGeluGrad(const OpCall& call) {
  call.attributes.Get<bool>("approximate");
  return InferSameShapes(call);
}

void GeluGradKernel(const OpCall& call, Outputs out) {
  const bool approximate = call.attributes.Get<bool>("approximate");
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    const T* dy = Elements<T>(call.inputs[0]);
    const T* x = Elements<T>(call.inputs[1]);
    T* dx = Elements<T>(out[0]);
    ParallelFor(out[0].size(), kExpCost, [&](int64_t begin, int64_t end) {
      Vectorized<T>().gelu_grad(approximate, dy + begin, x + begin, dx + begin, end - begin);
    });
  });
}

Values GeluGradFormula(ValueSpan inputs, const Attributes& attributes) {
  const Value& dy = inputs[0];
  const Value x = Maximum(Minimum(inputs[1], kGeluIsStraight), -kGeluIsStraight);
  const Value square = Square(x);
  if (!attributes.Get<bool>("approximate")) {
    const Value density = kSqrt2OverPi / 2 * Exp(-0.5 * square);
    return {dy * (0.5 + 0.5 * Erf(kInverseSqrt2 * x) + x * density)};
  }
  const Value t = Tanh(kSqrt2OverPi * x * (1 + kCubicTerm * square));
  const Value inner_slope = kSqrt2OverPi * (1 + 3 * kCubicTerm * square);
  return {dy * (0.5 * (1 + t + TanhGrad(x * inner_slope, t)))};
}

}  // namespace

OpList UnaryOps() {
  using enum Accept;
  const auto neg = [](auto x) { return -Wrapping(x); };
  const auto abs = [](auto x) { return x <= 0 ? 0 - Wrapping(x) : Wrapping(x); };
  const auto sign = []<typename T>(T x) { return x > 0 ? T{1} : x < 0 ? T{-1} : x; };
  const auto square = [](auto x) { return Wrapping(x) * Wrapping(x); };
  const auto sqrt = [](auto x) { return std::sqrt(x); };
  const auto relu = []<typename T>(T x) { return x < 0 ? T{0} : x; };
  const auto softplus = [relu](auto x) { return relu(x) + std::log1p(std::exp(-std::abs(x))); };
  const auto exp = []<typename T>(const T* x, auto... rest) { Vectorized<T>().exp(x, rest...); };
  const auto log = []<typename T>(const T* x, auto... rest) { Vectorized<T>().log(x, rest...); };
  const auto erf = []<typename T>(const T* x, auto... rest) { Vectorized<T>().erf(x, rest...); };
  const auto tanh = []<typename T>(const T* x, auto... rest) { Vectorized<T>().tanh(x, rest...); };
  const auto sigmoid = []<typename T>(const T* x, auto... rest) {
    Vectorized<T>().sigmoid(x, rest...);
  };
  const Formula negated = [](const Backward& b) -> Values { return {-b.dy()}; };
  return {Elementwise<kNumbers>("Neg", neg, Rule(kKeepNothing, negated)),
          Elementwise<kNumbers>("Abs", abs, FromInput<AbsGrad>()),
          Elementwise<kNumbers>("Sign", sign, NoGradient()),
          Elementwise<kNumbers>("Square", square, FromInput<SquareGrad>()),
          Elementwise("Sqrt", sqrt, FromOutput<SqrtGrad>()),
          Elementwise("Relu", relu, FromOutput<ReluGrad>()),
          Elementwise("Softplus", softplus, FromInput<SoftplusGrad>()),
          Blockwise<kFloats>("Exp", kExpCost, exp, FromOutput<Mul>()),
          Blockwise<kFloats>("Log", kExpCost, log, FromInput<Div>()),
          Blockwise<kFloats>("Erf", kExpCost, erf, FromInput<ErfGrad>()),
          Blockwise<kFloats>("Tanh", kExpCost, tanh, FromOutput<TanhGrad>()),
          Blockwise<kFloats>("Sigmoid", kExpCost, sigmoid, FromOutput<SigmoidGrad>()),
          {.name = "Gelu",
           .attributes = {{"approximate", false}},
           .infer = InferGelu,
           .kernel = GeluKernel,
           .gradient = Rule(kKeepInputs, GeluGradient)},
          {.name = "GeluGrad",
           .attributes = {{"approximate", false}},
           .infer = InferGeluGrad,
           .kernel = GeluGradKernel,
           .gradient = AsUnfused<GeluGradFormula>()}};
}

Value Neg(const Value& x) { return Apply("Neg", {x}); }
Value Abs(const Value& x) { return Apply("Abs", {x}); }
Value Sign(const Value& x) { return Apply("Sign", {x}); }
Value Square(const Value& x) { return Apply("Square", {x}); }
Value Sqrt(const Value& x) { return Apply("Sqrt", {x}); }
Value Exp(const Value& x) { return Apply("Exp", {x}); }
Value Log(const Value& x) { return Apply("Log", {x}); }
Value Erf(const Value& x) { return Apply("Erf", {x}); }
Value Tanh(const Value& x) { return Apply("Tanh", {x}); }
Value Sigmoid(const Value& x) { return Apply("Sigmoid", {x}); }
Value Softplus(const Value& x) { return Apply("Softplus", {x}); }
Value Relu(const Value& x) { return Apply("Relu", {x}); }

Value Gelu(const Value& x, bool approximate) {
  return Apply("Gelu", {x}, {{"approximate", approximate}});
}

}  // namespace gradpool::autodiff
