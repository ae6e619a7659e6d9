// Layer norm and RMS norm, over the last axis. The gradient finds each row's moments again, which
// costs little while the row is in the cache, so a tape keeps only the inputs.
#include <algorithm>
#include <cmath>

#include "autodiff/builtin_ops.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"
#include "autodiff/ops/vector_math.h"

namespace gradpool::autodiff {
namespace {

constexpr int64_t kNormCost = 3;

// Checks input `first` and those after it, which have a value for each column of x.
PartialShape ColumnsOf(const OpCall& call, const PartialShape& x, size_t first) {
  const auto epsilon = call.attributes.Get<double>("epsilon");
  if (!std::isfinite(epsilon) || epsilon < 0) Fail("epsilon is %g, expected 0 or more", epsilon);
  int64_t width = LastDim(x);
  for (size_t i = first; i < call.inputs.size(); ++i) {
    width = Unify(width, DimsOfRank(call, i, 1)[0], "the widths");
  }
  return {width};
}

// The inputs are x, the scale and, if centered, the offset.
template <bool kCentered>
Types InferNorm(const OpCall& call) {
  const DType dtype = ExpectInputs(call, kCentered ? 3 : 2, Accept::kFloats);
  ColumnsOf(call, call.inputs[0].shape(), 1);
  return {{dtype, call.inputs[0].shape()}};
}

template <bool kCentered>
void NormKernel(const OpCall& call, Outputs out) {
  const Norm norm{out[0].shape().back(), call.attributes.Get<double>("epsilon"), kCentered};
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    const auto normalize = Vectorized<T>().normalize;
    const T* x = Elements<T>(call.inputs[0]);
    const T* scale = Elements<T>(call.inputs[1]);
    const T* offset = kCentered ? Elements<T>(call.inputs[2]) : nullptr;
    T* y = Elements<T>(out[0]);
    ForEachRow(out[0], kNormCost, [&](int64_t row, int64_t width) {
      normalize(norm, x + row * width, scale, offset, y + row * width);
    });
  });
}

// From dy, x and the scale, a gradient for each input of the norm.
template <bool kCentered>
Types InferNormGrad(const OpCall& call) {
  const DType dtype = ExpectInputs(call, 3, Accept::kFloats);
  const PartialShape x = Unify(call.inputs[0].shape(), call.inputs[1].shape(), "the shapes");
  Types types(kCentered ? 3 : 2, {dtype, ColumnsOf(call, x, 2)});
  types[0].shape = x;
  return types;
}

template <bool kCentered>
void NormGradKernel(const OpCall& call, Outputs out) {
  // Each block of rows has sums of its own, so threads share nothing and long sums lose little.
  constexpr int64_t kBlockRows = 64;
  const int64_t width = out[1].size();
  if (width == 0) return;
  const int64_t rows = out[0].size() / width;
  const int64_t blocks = (rows + kBlockRows - 1) / kBlockRows;
  const Norm norm{width, call.attributes.Get<double>("epsilon"), kCentered};
  Tensor dscales = Tensor::Zeros(out[0].dtype(), {blocks, width});
  Tensor doffsets = Tensor::Zeros(out[0].dtype(), {blocks, width});
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    const auto normalize_grad = Vectorized<T>().normalize_grad;
    const T* dy = Elements<T>(call.inputs[0]);
    const T* x = Elements<T>(call.inputs[1]);
    const T* scale = Elements<T>(call.inputs[2]);
    T* dx = Elements<T>(out[0]);
    ParallelFor(blocks, kBlockRows * width * kNormCost, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin * kBlockRows; row < std::min(rows, end * kBlockRows); ++row) {
        const int64_t sums = row / kBlockRows * width;
        normalize_grad(norm, dy + row * width, x + row * width, scale, dx + row * width,
                       Elements<T>(dscales) + sums, Elements<T>(doffsets) + sums);
      }
    });
  });
  out[1] = Sum(dscales, 0).tensor();
  if (kCentered) out[2] = Sum(doffsets, 0).tensor();
}

template <bool kCentered>
Values NormGradFormula(ValueSpan inputs, const Attributes& attributes) {
  const auto mean = [](const Value& v) { return Mean(v, -1, /*keep_dims=*/true); };
  const auto center = [&](const Value& v) { return kCentered ? v - mean(v) : v; };
  const Value& dy = inputs[0];
  const Value& scale = inputs[2];
  const Value x = center(inputs[1]);
  const Value deviation = Sqrt(mean(Square(x)) + attributes.Get<double>("epsilon"));
  const Value unit = x / deviation;
  const Value scaled = dy * scale;
  Values gradients = {(center(scaled) - unit * mean(scaled * unit)) / deviation,
                      SumLike(dy * unit, scale)};
  if (kCentered) gradients.push_back(SumLike(dy, scale));
  return gradients;
}

template <bool kCentered>
void AddNormPair(OpList& ops) {
  static constexpr const char* kGrad = kCentered ? "LayerNormGrad" : "RmsNormGrad";
  ops.push_back({.name = kCentered ? "LayerNorm" : "RmsNorm",
                 .attributes = {{"epsilon", kNormEpsilon}},
                 .infer = InferNorm<kCentered>,
                 .kernel = NormKernel<kCentered>,
                 .gradient = Rule(kKeepInputs, [](const Backward& b) {
                   return ApplyForAll(kGrad, {b.dy(), b.x(0), b.x(1)}, b.attributes);
                 })});
  ops.push_back({.name = kGrad,
                 .attributes = {{"epsilon", kNormEpsilon}},
                 .infer = InferNormGrad<kCentered>,
                 .kernel = NormGradKernel<kCentered>,
                 .gradient = AsUnfused<NormGradFormula<kCentered>>()});
}

}  // namespace

OpList NormalizationOps() {
  OpList ops;
  AddNormPair<true>(ops);
  AddNormPair<false>(ops);
  return ops;
}

Value LayerNorm(const Value& x, const Value& scale, const Value& offset, double epsilon) {
  return Apply("LayerNorm", {x, scale, offset}, {{"epsilon", epsilon}});
}

Value RmsNorm(const Value& x, const Value& scale, double epsilon) {
  return Apply("RmsNorm", {x, scale}, {{"epsilon", epsilon}});
}

}  // namespace gradpool::autodiff
