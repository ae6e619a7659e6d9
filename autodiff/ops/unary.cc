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

// The constants of Gelu: x * Phi(x), where Phi is the normal distribution or its approximation.
constexpr double kInverseSqrt2 = std::numbers::sqrt2 / 2;
constexpr double kSqrt2OverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kCubicTerm = 0.044715;

// An op whose kernel is `block(in, out, count)`.
template <Accept kAccept, typename Block>
Op Blockwise(const char* name, Block block, const GradientFactory& gradient) {
  return {.name = name,
          .infer = InferAsInput<kAccept>,
          .kernel =
              [block](const OpCall& call, Outputs out) {
                VisitAccepted<kAccept>(out[0].dtype(), [&]<typename T>(T) {
                  block(Elements<T>(call.inputs[0]), Elements<T>(out[0]), out[0].size());
                });
              },
          .gradient = gradient};
}

template <Accept kAccept = Accept::kFloats, typename Function>
Op Elementwise(const char* name, Function function, const GradientFactory& gradient) {
  const auto block = [function]<typename T>(const T* in, T* out, int64_t count) {
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<T>(function(in[i]));
  };
  return Blockwise<kAccept>(name, block, gradient);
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

template <typename T>
void VectorSigmoid(const T* in, T* out, int64_t count) {
  for (int64_t i = 0; i < count; ++i) out[i] = -in[i];
  VectorExp(out, out, count);
  for (int64_t i = 0; i < count; ++i) out[i] = 1 / (1 + out[i]);
}

template <typename T>
void VectorGelu(bool approximate, const T* x, T* out, int64_t count) {
  if (approximate) {
    for (int64_t i = 0; i < count; ++i) {
      out[i] = T{kSqrt2OverPi} * (x[i] + T{kCubicTerm} * x[i] * x[i] * x[i]);
    }
    VectorTanh(out, out, count);
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = std::erf(T{kInverseSqrt2} * x[i]);
  }
  for (int64_t i = 0; i < count; ++i) out[i] = x[i] / 2 * (1 + out[i]);
}

Values GeluGradient(const Backward& b) {
  // Beyond this the slope is exactly 0 or 1, while powers of x would overflow and give NaN.
  constexpr double kStraight = 40;
  const Value input = b.x();
  const Value x =
      Maximum(Minimum(input, ScalarLike(input, kStraight)), ScalarLike(input, -kStraight));
  const Value square = Square(x);
  if (!b.attributes.Get<bool>("approximate")) {
    const Value density = kSqrt2OverPi / 2 * Exp(-0.5 * square);
    return {b.dy() * (0.5 + 0.5 * Erf(kInverseSqrt2 * x) + x * density)};
  }
  const Value t = Tanh(kSqrt2OverPi * x * (1 + kCubicTerm * square));
  const Value inner_slope = kSqrt2OverPi * (1 + 3 * kCubicTerm * square);
  return {b.dy() * (0.5 * (1 + t + TanhGrad(x * inner_slope, t)))};
}

Op GeluOp() {
  return {.name = "Gelu",
          .attributes = {{"approximate", false}},
          .infer =
              [](const OpCall& call) {
                call.attributes.Get<bool>("approximate");
                return InferAsInput<Accept::kFloats>(call);
              },
          .kernel =
              [](const OpCall& call, Outputs out) {
                VisitWideType(out[0].dtype(), [&]<typename T>(T) {
                  VectorGelu(call.attributes.Get<bool>("approximate"), Elements<T>(call.inputs[0]),
                             Elements<T>(out[0]), out[0].size());
                });
              },
          .gradient = Rule(kKeepInputs, GeluGradient)};
}

}  // namespace

OpList UnaryOps() {
  using enum Accept;
  const auto neg = [](auto x) { return -Wrapping(x); };
  const auto abs = [](auto x) { return x <= 0 ? 0 - Wrapping(x) : Wrapping(x); };
  const auto sign = []<typename T>(T x) { return x > 0 ? T{1} : x < 0 ? T{-1} : x; };
  const auto square = [](auto x) { return Wrapping(x) * Wrapping(x); };
  const auto sqrt = [](auto x) { return std::sqrt(x); };
  const auto log = [](auto x) { return std::log(x); };
  const auto erf = [](auto x) { return std::erf(x); };
  const auto relu = []<typename T>(T x) { return x < 0 ? T{0} : x; };
  const auto softplus = [relu](auto x) { return relu(x) + std::log1p(std::exp(-std::abs(x))); };
  const auto exp = [](auto... block) { VectorExp(block...); };
  const auto tanh = [](auto... block) { VectorTanh(block...); };
  const auto sigmoid = [](auto... block) { VectorSigmoid(block...); };
  const Formula negated = [](const Backward& b) -> Values { return {-b.dy()}; };
  return {Elementwise<kNumbers>("Neg", neg, Rule(kKeepNothing, negated)),
          Elementwise<kNumbers>("Abs", abs, FromInput<AbsGrad>()),
          Elementwise<kNumbers>("Sign", sign, NoGradient()),
          Elementwise<kNumbers>("Square", square, FromInput<SquareGrad>()),
          Elementwise("Sqrt", sqrt, FromOutput<SqrtGrad>()),
          Elementwise("Log", log, FromInput<Div>()),
          Elementwise("Erf", erf, FromInput<ErfGrad>()),
          Elementwise("Relu", relu, FromOutput<ReluGrad>()),
          Elementwise("Softplus", softplus, FromInput<SoftplusGrad>()),
          Blockwise<kFloats>("Exp", exp, FromOutput<Mul>()),
          Blockwise<kFloats>("Tanh", tanh, FromOutput<TanhGrad>()),
          Blockwise<kFloats>("Sigmoid", sigmoid, FromOutput<SigmoidGrad>()),
          GeluOp()};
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
