// Softmax and its kin, over the last axis.
#include <vector>

#include "autodiff/builtin_ops.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"
#include "autodiff/ops/vector_math.h"

namespace gradpool::autodiff {
namespace {

Types InferSoftmax(const OpCall& call) {
  Types types = InferAsInput<Accept::kFloats>(call);
  LastDim(types[0].shape);
  return types;
}

template <bool kLog>
void SoftmaxKernel(const OpCall& call, Outputs out) {
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    const auto apply = kLog ? Vectorized<T>().log_softmax : Vectorized<T>().softmax;
    const T* x = Elements<T>(call.inputs[0]);
    T* y = Elements<T>(out[0]);
    ForEachRow(out[0], kExpCost,
               [&](int64_t row, int64_t width) { apply(x + row * width, y + row * width, width); });
  });
}

// The inputs are dy and y.
Types InferSoftmaxGrad(const OpCall& call) {
  Types types = InferSameShapes(call);
  LastDim(types[0].shape);
  return types;
}

template <bool kLog>
void SoftmaxGradKernel(const OpCall& call, Outputs out) {
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    const auto apply = kLog ? Vectorized<T>().log_softmax_grad : Vectorized<T>().softmax_grad;
    const T* dy = Elements<T>(call.inputs[0]);
    const T* y = Elements<T>(call.inputs[1]);
    T* dx = Elements<T>(out[0]);
    ForEachRow(out[0], kExpCost, [&](int64_t row, int64_t width) {
      apply(dy + row * width, y + row * width, dx + row * width, width);
    });
  });
}

template <bool kLog>
Values SoftmaxGradFormula(ValueSpan inputs, const Attributes& /*attributes*/) {
  const Value& dy = inputs[0];
  const Value& y = inputs[1];
  if (kLog) return {dy - Exp(y) * Sum(dy, -1, /*keep_dims=*/true)};
  return {y * (dy - Sum(dy * y, -1, /*keep_dims=*/true))};
}

template <bool kLog>
void AddSoftmaxPair(OpList& ops) {
  static constexpr const char* kGrad = kLog ? "LogSoftmaxGrad" : "SoftmaxGrad";
  ops.push_back({.name = kLog ? "LogSoftmax" : "Softmax",
                 .infer = InferSoftmax,
                 .kernel = SoftmaxKernel<kLog>,
                 .gradient = Rule(kKeepOutputs, [](const Backward& b) -> Values {
                   return {Apply(kGrad, {b.dy(), b.y()})};
                 })});
  ops.push_back({.name = kGrad,
                 .infer = InferSoftmaxGrad,
                 .kernel = SoftmaxGradKernel<kLog>,
                 .gradient = AsUnfused<SoftmaxGradFormula<kLog>>()});
}

// Checks logits [n, classes] against labels [n], and gives the logits' type.
Type LabelledLogits(const OpCall& call, size_t logits, size_t labels) {
  CommonDType({call.inputs[labels]}, Accept::kIndices);
  Shape dims = DimsOfRank(call, logits, 2);
  dims[0] = Unify(dims[0], DimsOfRank(call, labels, 1)[0], "the numbers of logits and of labels");
  return {CommonDType({call.inputs[logits]}, Accept::kFloats), dims};
}

// Where each label's logit is.
std::vector<int64_t> LabelPositions(const Value& labels, int64_t classes) {
  const Tensor wide = labels.tensor().Cast(DType::kInt64);
  std::vector<int64_t> positions;
  positions.reserve(wide.size());
  for (const int64_t label : wide.values<int64_t>()) {
    if (label < 0 || label >= classes) {
      Fail("label %d, in row %d, is not one of %d classes", label, positions.size(), classes);
    }
    positions.push_back(std::ssize(positions) * classes + label);
  }
  return positions;
}

Types InferCrossEntropy(const OpCall& call) {
  ExpectInputs(call, 2);
  const Type logits = LabelledLogits(call, 0, 1);
  return {{logits.dtype, {logits.shape.dims()[0]}}};
}

void CrossEntropyKernel(const OpCall& call, Outputs out) {
  const Tensor& logits = call.inputs[0].tensor();
  const std::vector<int64_t> positions = LabelPositions(call.inputs[1], logits.shape()[1]);
  VisitWideType(logits.dtype(), [&]<typename T>(T) {
    const auto log_sum_exp = Vectorized<T>().log_sum_exp;
    const T* x = logits.values<T>().data();
    ForEachRow(logits, kExpCost, [&](int64_t row, int64_t width) {
      const auto [largest, rest] = log_sum_exp(x + row * width, width);
      Elements<T>(out[0])[row] = rest - (x[positions[row]] - largest);
    });
  });
}

// The inputs are the logits, the labels and the losses' gradient.
Types InferCrossEntropyGrad(const OpCall& call) {
  ExpectInputs(call, 3);
  const Type logits = LabelledLogits(call, 0, 1);
  CommonDType({call.inputs[0], call.inputs[2]}, Accept::kFloats);
  Unify(logits.shape.dims()[0], DimsOfRank(call, 2, 1)[0], "the numbers of logits and of losses");
  return {logits};
}

void CrossEntropyGradKernel(const OpCall& call, Outputs out) {
  const std::vector<int64_t> positions = LabelPositions(call.inputs[1], out[0].shape()[1]);
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    const auto softmax = Vectorized<T>().softmax;
    const T* x = Elements<T>(call.inputs[0]);
    const T* dy = Elements<T>(call.inputs[2]);
    T* dx = Elements<T>(out[0]);
    ForEachRow(out[0], kExpCost, [&](int64_t row, int64_t width) {
      T* errors = dx + row * width;
      softmax(x + row * width, errors, width);
      dx[positions[row]] -= 1;
      const T factor = dy[row];
      for (int64_t i = 0; i < width; ++i) errors[i] *= factor;
    });
  });
}

Values CrossEntropyGradFormula(ValueSpan inputs, const Attributes& /*attributes*/) {
  const Value errors = Softmax(inputs[0]) - Apply("OneHotLike", {inputs[1], inputs[0]});
  return {errors * Reshape(inputs[2], {-1, 1})};
}

Types InferOneHot(const OpCall& call) {
  ExpectInputs(call, 2);
  return {LabelledLogits(call, 1, 0)};
}

Payload OneHotForward(const OpCall& call, const Type& type) {
  Tensor result = Tensor::Zeros(type.dtype, type.shape.dims());
  VisitWideType(type.dtype, [&]<typename T>(T) {
    for (const int64_t position : LabelPositions(call.inputs[0], result.shape()[1])) {
      Elements<T>(result)[position] = 1;
    }
  });
  return result;
}

Values CrossEntropyGradient(const Backward& b) {
  return {Apply("SparseSoftmaxCrossEntropyGrad", {b.x(0), b.x(1), b.dy()})};
}

}  // namespace

OpList SoftmaxOps() {
  OpList ops = {
      {.name = "SparseSoftmaxCrossEntropyWithLogits",
       .infer = InferCrossEntropy,
       .kernel = CrossEntropyKernel,
       .gradient = Rule(kKeepInputs, CrossEntropyGradient)},
      {.name = "SparseSoftmaxCrossEntropyGrad",
       .infer = InferCrossEntropyGrad,
       .kernel = CrossEntropyGradKernel,
       .gradient = AsUnfused<CrossEntropyGradFormula>()},
      {.name = "OneHotLike", .infer = InferOneHot, .forward = OneHotForward, .first_outline = 1},
  };
  AddSoftmaxPair<false>(ops);
  AddSoftmaxPair<true>(ops);
  return ops;
}

Value Softmax(const Value& x) { return Apply("Softmax", {x}); }
Value LogSoftmax(const Value& x) { return Apply("LogSoftmax", {x}); }

Value SparseSoftmaxCrossEntropyWithLogits(const Value& logits, const Value& labels) {
  return Apply("SparseSoftmaxCrossEntropyWithLogits", {logits, labels});
}

}  // namespace gradpool::autodiff
