// Functions of two or more elements.
#include <algorithm>
#include <cmath>
#include <limits>

#include "autodiff/builtin_ops.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"
#include "autodiff/ops/vector_math.h"

namespace gradpool::autodiff {
namespace {

// A loop for each pattern of strides, so that each one vectorises.
template <typename In, typename Out, typename Function>
void ApplyToRun(const Run& run, Out* out, const In* x, const In* y, Function function) {
  out += run.offset[0];
  x += run.offset[1];
  y += run.offset[2];
  const int64_t length = run.length;
  if (run.stride[1] == 0) {
    const In fixed = *x;
    for (int64_t i = 0; i < length; ++i) out[i] = static_cast<Out>(function(fixed, y[i]));
  } else if (run.stride[2] == 0) {
    const In fixed = *y;
    for (int64_t i = 0; i < length; ++i) out[i] = static_cast<Out>(function(x[i], fixed));
  } else {
    for (int64_t i = 0; i < length; ++i) out[i] = static_cast<Out>(function(x[i], y[i]));
  }
}

struct Power {
  template <typename T>
  T operator()(T x, T y) const {
    return std::pow(x, y);
  }
};

// For floats, e^(y ln x) in doubles has digits to spare, and vector kernels.
void ApplyToRun(const Run& run, float* out, const float* x, const float* y, Power power) {
  constexpr int64_t kBlock = 256;
  const VectorMath<double>& math = Vectorized<double>();
  const int64_t x_step = run.stride[1];
  const int64_t y_step = run.stride[2];
  double wide[kBlock];
  for (int64_t first = 0; first < run.length; first += kBlock) {
    const int64_t count = std::min(kBlock, run.length - first);
    const float* bases = x + run.offset[1] + first * x_step;
    const float* exponents = y + run.offset[2] + first * y_step;
    float* results = out + run.offset[0] + first;
    for (int64_t i = 0; i < count; ++i) wide[i] = bases[i * x_step];
    math.log(wide, wide, count);
    if (y_step == 0) {
      for (int64_t i = 0; i < count; ++i) wide[i] *= exponents[0];
    } else {
      for (int64_t i = 0; i < count; ++i) wide[i] *= exponents[i];
    }
    math.exp(wide, wide, count);
    std::copy_n(wide, count, results);
    // Where the formula fails, as it does without a positive base, it gives 0, infinity or NaN.
    const auto is_doubtful = [](float z) {
      return !(z > 0) || z > std::numeric_limits<float>::max();
    };
    int doubts = 0;
    for (int64_t i = 0; i < count; ++i) doubts += is_doubtful(results[i]);
    for (int64_t i = 0; doubts > 0 && i < count; ++i) {
      if (is_doubtful(results[i])) results[i] = power(bases[i * x_step], exponents[i * y_step]);
    }
  }
}

template <Accept kAccept, bool kCompares>
Types InferBinary(const OpCall& call) {
  const DType dtype = ExpectInputs(call, 2, kAccept);
  return {{kCompares ? DType::kBool : dtype,
           Broadcast(call.inputs[0].shape(), call.inputs[1].shape())}};
}

template <Accept kAccept, typename Function>
Op Binary(const char* name, Function function, const GradientFactory& gradient = {}) {
  constexpr bool kCompares = std::is_same_v<decltype(function(0.0, 0.0)), bool>;
  const auto kernel = [function](const OpCall& call, Outputs out) {
    const Tensor& x = call.inputs[0].tensor();
    const Tensor& y = call.inputs[1].tensor();
    VisitAccepted<kAccept>(x.dtype(), [&]<typename T>(T) {
      auto* result = Elements<std::conditional_t<kCompares, bool, T>>(out[0]);
      ForEachBroadcastRunInParallel({out.data(), &x, &y}, [&](const Run& run) {
        ApplyToRun(run, result, x.values<T>().data(), y.values<T>().data(), function);
      });
    });
  };
  return {.name = name,
          .infer = InferBinary<kAccept, kCompares>,
          .kernel = kernel,
          .gradient = gradient};
}

// Computes those of the two gradients that are needed, and undoes the broadcasting.
template <typename First, typename Second>
Values Partials(const Backward& b, First first, Second second) {
  const Value dy = b.dy();
  return {b.needs(0) ? b.Unbroadcast(first(dy), 0) : Value(),
          b.needs(1) ? b.Unbroadcast(second(dy), 1) : Value()};
}

Value AsItIs(const Value& dy) { return dy; }
Value Nothing(const Value& dy) { return ZerosLike(dy); }

Values AddGradient(const Backward& b) { return Partials(b, AsItIs, AsItIs); }
Values SubGradient(const Backward& b) { return Partials(b, AsItIs, Neg); }

Values MulGradient(const Backward& b) {
  return Partials(
      b, [&](const Value& dy) { return dy * b.x(1); },
      [&](const Value& dy) { return dy * b.x(0); });
}

Values DivGradient(const Backward& b) {
  return Partials(
      b, [&](const Value& dy) { return dy / b.x(1); },
      [&](const Value& dy) { return dy * (-b.y() / b.x(1)); });
}

// x^0 is flat, but its slope 0 * x^-1 is NaN where 1 / x overflows, so there the base becomes 1.
// Elsewhere it must stay, for the second derivative.
Value SafeBase(const Value& base, const Value& exponent) {
  const bool is_number = !exponent.is_symbolic() && exponent.tensor().size() == 1;
  if (is_number && exponent.item() != 0) return base;
  const double smallest = base.dtype() == DType::kFloat32 ? std::numeric_limits<float>::min()
                                                          : std::numeric_limits<double>::min();
  const Value invertible = Select(Abs(base) < smallest, ScalarLike(base, 1), base);
  return Select(Equal(exponent, ScalarLike(exponent, 0)), invertible, base);
}

Values PowGradient(const Backward& b) {
  const Value base = b.x(0);
  const Value exponent = b.x(1);
  return Partials(
      b,
      [&](const Value& dy) { return dy * exponent * Pow(SafeBase(base, exponent), exponent - 1); },
      [&](const Value& dy) {
        const Value positive = base > 0;
        const Value log = Log(Select(positive, base, ScalarLike(base, 1)));
        return dy * Select(positive, b.y(), ScalarLike(base, 0)) * log;
      });
}

// For Maximum and Minimum. The second input gets the gradient where it wins outright.
template <Value (*kLoses)(const Value&, const Value&)>
Values ExtremeGradient(const Backward& b) {
  const Value second_wins = kLoses(b.x(0), b.x(1));
  const Value zero = ScalarLike(b.x(0), 0);
  return Partials(
      b, [&](const Value& dy) { return Select(second_wins, zero, dy); },
      [&](const Value& dy) { return Select(second_wins, dy, zero); });
}

Values ReluGradGradient(const Backward& b) {
  return Partials(b, [&](const Value& dy) { return ReluGrad(dy, b.x(1)); }, Nothing);
}

Values TanhGradGradient(const Backward& b) {
  return Partials(
      b, [&](const Value& dy) { return TanhGrad(dy, b.x(1)); },
      [&](const Value& dy) { return dy * b.x(0) * (-2 * b.x(1)); });
}

Values SigmoidGradGradient(const Backward& b) {
  return Partials(
      b, [&](const Value& dy) { return SigmoidGrad(dy, b.x(1)); },
      [&](const Value& dy) { return dy * b.x(0) * (1 - 2 * b.x(1)); });
}

Values SigmoidLossGradient(const Backward& b) {
  return Partials(
      b, [&](const Value& dy) { return dy * (Sigmoid(b.x(0)) - b.x(1)); },
      [&](const Value& dy) { return -dy * b.x(0); });
}

Op SigmoidLoss() {
  const auto loss = []<typename T>(T logit, T label) {
    return std::max<T>(logit, 0) - logit * label + std::log1p(std::exp(-std::abs(logit)));
  };
  Op op = Binary<Accept::kFloats>("SigmoidCrossEntropyWithLogits", loss,
                                  Rule(kKeepInputs, SigmoidLossGradient));
  // Broadcasting would turn logits [n, 1] and labels [n] into n * n losses without a word.
  op.infer = InferSameShapes;
  return op;
}

Types InferSelect(const OpCall& call) {
  ExpectInputs(call, 3);
  if (call.inputs[0].dtype() != DType::kBool) Fail("the condition must be bool");
  const PartialShape choices = Broadcast(call.inputs[1].shape(), call.inputs[2].shape());
  return {{CommonDType(call.inputs.subspan(1), Accept::kAnything),
           Broadcast(call.inputs[0].shape(), choices)}};
}

void SelectKernel(const OpCall& call, Outputs out) {
  const Tensor& condition = call.inputs[0].tensor();
  const Tensor& x = call.inputs[1].tensor();
  const Tensor& y = call.inputs[2].tensor();
  VisitDType(x.dtype(), [&]<typename T>(T) {
    ForEachBroadcastRunInParallel({out.data(), &condition, &x, &y}, [&](const Run& run) {
      T* result = Elements<T>(out[0]) + run.offset[0];
      const bool* chosen = condition.values<bool>().data() + run.offset[1];
      const T* first = x.values<T>().data() + run.offset[2];
      const T* second = y.values<T>().data() + run.offset[3];
      for (int64_t i = 0; i < run.length; ++i) {
        result[i] =
            chosen[i * run.stride[1]] ? first[i * run.stride[2]] : second[i * run.stride[3]];
      }
    });
  });
}

Values SelectGradient(const Backward& b) {
  const Value dy = b.dy();
  const Value zero = ScalarLike(dy, 0);
  return {Value(), b.needs(1) ? b.Unbroadcast(Select(b.x(0), dy, zero), 1) : Value(),
          b.needs(2) ? b.Unbroadcast(Select(b.x(0), zero, dy), 2) : Value()};
}

Types InferAddN(const OpCall& call) {
  ExpectAtLeast(call, 1);
  PartialShape shape;
  for (const Value& term : call.inputs) shape = Unify(shape, term.shape(), "the shapes");
  return {{CommonDType(call.inputs, Accept::kNumbers), shape}};
}

void AddNKernel(const OpCall& call, Outputs out) {
  VisitAccepted<Accept::kNumbers>(out[0].dtype(), [&]<typename T>(T) {
    const int64_t count = out[0].size();
    T* sum = Elements<T>(out[0]);
    std::copy_n(Elements<T>(call.inputs[0]), count, sum);
    for (const Value& input : call.inputs.subspan(1)) {
      const T* term = Elements<T>(input);
      for (int64_t i = 0; i < count; ++i) sum[i] = Wrapping(sum[i]) + Wrapping(term[i]);
    }
  });
}

Values AddNGradient(const Backward& b) { return Values(b.num_inputs(), b.dy()); }

}  // namespace

OpList BinaryOps() {
  using enum Accept;
  const auto add = [](auto x, auto y) { return Wrapping(x) + Wrapping(y); };
  const auto sub = [](auto x, auto y) { return Wrapping(x) - Wrapping(y); };
  const auto mul = [](auto x, auto y) { return Wrapping(x) * Wrapping(y); };
  // NaN on either side gives NaN.
  const auto maximum = [](auto x, auto y) { return x < y || std::isnan(y) ? y : x; };
  const auto minimum = [](auto x, auto y) { return x > y || std::isnan(y) ? y : x; };
  const auto relu_grad = []<typename T>(T dy, T y) { return y > 0 ? dy : T{0}; };
  const auto tanh_grad = [](auto dy, auto y) { return dy * (1 - y * y); };
  const auto sigmoid_grad = [](auto dy, auto y) { return dy * y * (1 - y); };
  return {
      Binary<kNumbers>("Add", add, Rule(kKeepInputShapes, AddGradient)),
      Binary<kNumbers>("Sub", sub, Rule(kKeepInputShapes, SubGradient)),
      Binary<kNumbers>("Mul", mul, Rule(kKeepInputs, MulGradient)),
      Binary<kFloats>("Div", std::divides(), Rule(kKeepSecondInput | kKeepOutputs, DivGradient)),
      Binary<kFloats>("Pow", Power(), Rule(kKeepInputs | kKeepOutputs, PowGradient)),
      Binary<kNumbers>("Maximum", maximum, Rule(kKeepInputs, ExtremeGradient<Less>)),
      Binary<kNumbers>("Minimum", minimum, Rule(kKeepInputs, ExtremeGradient<Greater>)),
      Binary<kNumbers>("Less", std::less()),
      Binary<kNumbers>("Greater", std::greater()),
      Binary<kNumbers>("Equal", std::equal_to()),
      Binary<kNumbers>("LessEqual", std::less_equal()),
      Binary<kNumbers>("GreaterEqual", std::greater_equal()),
      Binary<kNumbers>("NotEqual", std::not_equal_to()),
      Binary<kFloats>("ReluGrad", relu_grad, Rule(kKeepSecondInput, ReluGradGradient)),
      Binary<kFloats>("TanhGrad", tanh_grad, Rule(kKeepInputs, TanhGradGradient)),
      Binary<kFloats>("SigmoidGrad", sigmoid_grad, Rule(kKeepInputs, SigmoidGradGradient)),
      SigmoidLoss(),
      {.name = "Select",
       .infer = InferSelect,
       .kernel = SelectKernel,
       .gradient = Rule(kKeepFirstInput, SelectGradient)},
      {.name = "AddN",
       .infer = InferAddN,
       .kernel = AddNKernel,
       .gradient = Rule(kKeepNothing, AddNGradient)},
  };
}

Value Add(const Value& x, const Value& y) { return Apply("Add", {x, y}); }
Value Sub(const Value& x, const Value& y) { return Apply("Sub", {x, y}); }
Value Mul(const Value& x, const Value& y) { return Apply("Mul", {x, y}); }
Value Div(const Value& x, const Value& y) { return Apply("Div", {x, y}); }
Value Pow(const Value& x, const Value& y) { return Apply("Pow", {x, y}); }
Value Maximum(const Value& x, const Value& y) { return Apply("Maximum", {x, y}); }
Value Minimum(const Value& x, const Value& y) { return Apply("Minimum", {x, y}); }
Value Less(const Value& x, const Value& y) { return Apply("Less", {x, y}); }
Value Greater(const Value& x, const Value& y) { return Apply("Greater", {x, y}); }
Value Equal(const Value& x, const Value& y) { return Apply("Equal", {x, y}); }
Value LessEqual(const Value& x, const Value& y) { return Apply("LessEqual", {x, y}); }
Value GreaterEqual(const Value& x, const Value& y) { return Apply("GreaterEqual", {x, y}); }
Value NotEqual(const Value& x, const Value& y) { return Apply("NotEqual", {x, y}); }
Value ReluGrad(const Value& dy, const Value& y) { return Apply("ReluGrad", {dy, y}); }
Value TanhGrad(const Value& dy, const Value& y) { return Apply("TanhGrad", {dy, y}); }
Value SigmoidGrad(const Value& dy, const Value& y) { return Apply("SigmoidGrad", {dy, y}); }
Value AddN(ValueSpan terms) { return Apply("AddN", terms); }

Value Pow(const Value& x, double y) {
  if (y == 2) return Square(x);
  return y == 3 ? Square(x) * x : Pow(x, ScalarLike(x, y));
}

Value Select(const Value& condition, const Value& x, const Value& y) {
  return Apply("Select", {condition, x, y});
}

Value SigmoidCrossEntropyWithLogits(const Value& logits, const Value& labels) {
  return Apply("SigmoidCrossEntropyWithLogits", {logits, labels});
}

}  // namespace gradpool::autodiff
