// The random ops. Each draw is computed from the key and its own position, so it does not depend
// on the threads or the instruction set.
#include "gradpool/autodiff/random.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <vector>

#include "autodiff/builtin_ops.h"
#include "autodiff/control_flow/selector.h"
#include "autodiff/graph/trace_scope.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"
#include "autodiff/ops/vector_math.h"
#include "base/scramble.h"
#include "gradpool/autodiff/graph.h"

namespace gradpool::autodiff {
namespace {

constexpr int64_t kDrawCost = 8;

void CheckKey(const Value& key) { CheckSelector("the key", key.type(), DType::kInt64); }

// The SplitMix64 sequence that a key starts.
class Draws {
 public:
  // Scrambled, since keys that users choose are often neighbours.
  explicit Draws(const Value& key) : start_(Scramble(*Elements<int64_t>(key))) {}

  uint64_t Bits(uint64_t position) const {
    return Scramble(start_ + (position + 1) * 0x9E3779B97F4A7C15);
  }

  // In [0, 1), with no more bits than T has, so that none rounds up to 1.
  template <typename T>
  T Uniform(uint64_t position) const {
    constexpr int kBits = std::numeric_limits<T>::digits;
    return static_cast<T>(static_cast<int64_t>(Bits(position) >> (64 - kBits))) /
           static_cast<T>(uint64_t{1} << kBits);
  }

  // By Box and Muller's method.
  double Normal(uint64_t position) const {
    return std::sqrt(-2 * std::log(1 - Uniform<double>(2 * position))) *
           std::cos(2 * std::numbers::pi * Uniform<double>(2 * position + 1));
  }

 private:
  uint64_t start_;
};

// Graph::Run and TracedLoss feed it.
Op RunCountOp() {
  return {.name = "RunCount",
          .infer = [](const OpCall& call) -> Types {
            ExpectInputs(call, 0);
            return {{DType::kInt64, ScalarShape()}};
          },
          .forward = [](const OpCall&, const Type&) -> Payload {
            Fail("only a graph counts its runs");
          }};
}

Op MixKeyOp() {
  return {.name = "MixKey",
          .infer = [](const OpCall& call) -> Types {
            ExpectInputs(call, 2);
            std::ranges::for_each(call.inputs, CheckKey);
            return {{DType::kInt64, ScalarShape()}};
          },
          .forward = [](const OpCall& call, const Type&) -> Payload {
            const uint64_t bits = Draws(call.inputs[0]).Bits(*Elements<int64_t>(call.inputs[1]));
            return Tensor::Scalar(static_cast<int64_t>(bits));
          }};
}

Types InferDropout(const OpCall& call) {
  ExpectInputs(call, 2);
  CheckKey(call.inputs[1]);
  const auto rate = call.attributes.Get<double>("rate");
  if (!(rate >= 0 && rate <= 1)) Fail("the rate is %g, expected 0 to 1", rate);
  return {{CommonDType({call.inputs[0]}, Accept::kFloats), call.inputs[0].shape()}};
}

void DropoutKernel(const OpCall& call, Outputs out) {
  const auto rate = call.attributes.Get<double>("rate");
  const auto threshold = static_cast<uint64_t>(rate * 0x1p32);
  const Draws draws(call.inputs[1]);
  const int64_t count = out[0].size();
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    // A table, since a branch on a random bit is often mispredicted.
    const T factors[] = {0, static_cast<T>(rate < 1 ? 1 / (1 - rate) : 0)};
    const T* x = Elements<T>(call.inputs[0]);
    T* y = Elements<T>(out[0]);
    // Each half of a draw decides one element.
    ParallelFor((count + 1) / 2, kDrawCost, [&](int64_t begin, int64_t end) {
      for (int64_t i = 2 * begin; i < 2 * end; i += 2) {
        const uint64_t bits = draws.Bits(i / 2);
        y[i] = x[i] * factors[(bits >> 32) >= threshold];
        if (i + 1 < count) y[i + 1] = x[i + 1] * factors[(bits & 0xFFFFFFFF) >= threshold];
      }
    });
  });
}

// The same key gives the same mask, so none is kept.
Values DropoutGradient(const Backward& b) {
  return {Apply("Dropout", {b.dy(), b.x(1)}, b.attributes)};
}

Types InferCategorical(const OpCall& call) {
  ExpectInputs(call, 2);
  CommonDType({call.inputs[0]}, Accept::kFloats);
  CheckKey(call.inputs[1]);
  if (LastDim(call.inputs[0].shape()) == 0) Fail("there are no classes to draw from");
  return {{DType::kInt64, WithoutLastDim(call.inputs[0].shape())}};
}

void CategoricalKernel(const OpCall& call, Outputs out) {
  const Tensor logits = call.inputs[0].tensor().Cast(DType::kFloat64);
  const int64_t classes = logits.shape().back();
  const Draws draws(call.inputs[1]);
  std::vector<double> sums(out[0].size() == 0 ? 0 : classes);
  for (int64_t row = 0; row < out[0].size(); ++row) {
    Vectorized<double>().softmax(&logits.values<double>()[row * classes], sums.data(), classes);
    for (int64_t i = 1; i < classes; ++i) sums[i] += sums[i - 1];
    if (std::isnan(sums.back())) {
      Fail("row %d of the logits has NaN or +infinity, or only -infinity", row);
    }
    // Above 0 and at most the total, so it falls in a class that has some probability.
    const double point = (1 - draws.Uniform<double>(row)) * sums.back();
    Elements<int64_t>(out[0])[row] = std::ranges::lower_bound(sums, point) - sums.begin();
  }
}

// The inputs are the key and what the output is like.
template <bool kNormal>
Op NoiseOp(const char* name) {
  return {.name = name,
          .infer = [](const OpCall& call) -> Types {
            ExpectInputs(call, 2);
            CheckKey(call.inputs[0]);
            return {{CommonDType({call.inputs[1]}, Accept::kFloats), call.inputs[1].shape()}};
          },
          .kernel =
              [](const OpCall& call, Outputs out) {
                const Draws draws(call.inputs[0]);
                VisitWideType(out[0].dtype(), [&]<typename T>(T) {
                  T* y = Elements<T>(out[0]);
                  ParallelFor(out[0].size(), kDrawCost, [&](int64_t begin, int64_t end) {
                    for (int64_t i = begin; i < end; ++i) {
                      y[i] = kNormal ? static_cast<T>(draws.Normal(i)) : draws.Uniform<T>(i);
                    }
                  });
                });
              },
          .first_outline = 1};
}

// The key for an op on `x`.
Value KeyFor(const Value& x, Random& random) {
  if (x.is_symbolic() || x.impl().context() != nullptr) return random.NextKey(x.context());
  if (Context* trace = TraceScope::Current()) return random.NextKey(*trace);
  EagerContext none;
  return random.NextKey(none);
}

Value Blank(Context& context, DType dtype, const Shape& shape) {
  OrThrow(ByteSize(dtype, shape));
  return context.Import(Tensor::Outline(dtype, shape));
}

}  // namespace

OpList RandomOps() {
  return {RunCountOp(),
          MixKeyOp(),
          {.name = "Dropout",
           .attributes = {{"rate"}},
           .infer = InferDropout,
           .kernel = DropoutKernel,
           .gradient = Rule(kKeepSecondInput, DropoutGradient)},
          {.name = "Categorical", .infer = InferCategorical, .kernel = CategoricalKernel},
          NoiseOp<false>("RandomUniformLike"),
          NoiseOp<true>("RandomNormalLike")};
}

Random::Random(uint64_t seed) : key_(Tensor::Scalar(static_cast<int64_t>(seed))) {}

Random::Random(Value key) : key_(std::move(key)) { CheckKey(key_); }

Value Random::NextKey(Context& context) {
  const Value base = key_.is_symbolic() ? key_ : context.Import(key_);
  Value key = Apply("MixKey", {base, Tensor::Scalar(draws_++)});
  if (!key.is_symbolic()) return key;
  const Context* home = key_.is_symbolic() ? key_.impl().context() : nullptr;
  for (const Value& count : dynamic_cast<TracingContext&>(key.context()).CountsWithin(home)) {
    key = Apply("MixKey", {key, count});
  }
  return key;
}

Value Dropout(const Value& x, double rate, Random& random) {
  return Apply("Dropout", {x, KeyFor(x, random)}, {{"rate", rate}});
}

Value Categorical(const Value& logits, Random& random) {
  return Apply("Categorical", {logits, KeyFor(logits, random)});
}

Value RandomUniformLike(const Value& like, Random& random) {
  return Apply("RandomUniformLike", {KeyFor(like, random), like});
}

Value RandomNormalLike(const Value& like, Random& random) {
  return Apply("RandomNormalLike", {KeyFor(like, random), like});
}

Value RandomUniform(Context& context, const Shape& shape, Random& random, DType dtype) {
  return RandomUniformLike(Blank(context, dtype, shape), random);
}

Value RandomNormal(Context& context, const Shape& shape, Random& random, DType dtype) {
  return RandomNormalLike(Blank(context, dtype, shape), random);
}

}  // namespace gradpool::autodiff
