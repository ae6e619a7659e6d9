// Softmax and its kin, over the last axis.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "autodiff/builtin_ops.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"
#include "autodiff/ops/vector_math.h"

namespace gradpool::autodiff {
namespace {

// The exponentials of a tensor's rows, each less its largest element so that none overflows.
template <typename T>
struct ShiftedExponentials {
  // Writes them to `out`, which is as large as x.
  ShiftedExponentials(const Tensor& x, T* out)
      : width(x.shape().back()), rows(width == 0 ? 0 : x.size() / width), shift(rows), sum(rows) {
    for (int64_t row = 0; row < rows; ++row) {
      const T* in = x.values<T>().data() + row * width;
      const T largest = shift[row] = *std::max_element(in, in + width);
      std::transform(in, in + width, out + row * width, [=](T value) { return value - largest; });
    }
    VectorExp(out, out, x.size());
    for (int64_t row = 0; row < rows; ++row) {
      sum[row] = static_cast<T>(std::accumulate(out + row * width, out + (row + 1) * width, 0.0));
    }
  }

  const int64_t width;
  const int64_t rows;
  std::vector<T> shift;
  std::vector<T> sum;
};

Types InferSoftmax(const OpCall& call) {
  Types types = InferAsInput<Accept::kFloats>(call);
  if (types[0].shape == ScalarShape()) Fail("a scalar has no last axis");
  return types;
}

template <bool kLog>
void SoftmaxKernel(const OpCall& call, Outputs out) {
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    const T* x = Elements<T>(call.inputs[0]);
    T* y = Elements<T>(out[0]);
    const ShiftedExponentials<T> e(call.inputs[0].tensor(), y);
    for (int64_t row = 0; row < e.rows; ++row, x += e.width, y += e.width) {
      const T shift = e.shift[row];
      const T total = kLog ? std::log(e.sum[row]) : e.sum[row];
      for (int64_t i = 0; i < e.width; ++i) y[i] = kLog ? x[i] - shift - total : y[i] / total;
    }
  });
}

Value RowSums(const Value& x) { return Sum(x, {-1}, /*keep_dims=*/true); }

Values SoftmaxGradient(const Backward& b) {
  const Value dy = b.dy();
  return {b.y() * (dy - RowSums(dy * b.y()))};
}

Values LogSoftmaxGradient(const Backward& b) {
  const Value dy = b.dy();
  return {dy - Exp(b.y()) * RowSums(dy)};
}

// Checks logits [n, classes] against labels [n], and gives the logits' type.
Type LabelledLogits(const OpCall& call, size_t logits, size_t labels) {
  ExpectInputs(call, 2);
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
  const Type logits = LabelledLogits(call, 0, 1);
  return {{logits.dtype, {logits.shape.dims()[0]}}};
}

void CrossEntropyKernel(const OpCall& call, Outputs out) {
  const Tensor& logits = call.inputs[0].tensor();
  const std::vector<int64_t> positions = LabelPositions(call.inputs[1], logits.shape()[1]);
  Tensor scratch = Tensor::Uninitialized(logits.dtype(), logits.shape());
  VisitWideType(logits.dtype(), [&]<typename T>(T) {
    const ShiftedExponentials<T> e(logits, Elements<T>(scratch));
    for (int64_t row = 0; row < e.rows; ++row) {
      const T logit = logits.values<T>()[positions[row]];
      Elements<T>(out[0])[row] = std::log(e.sum[row]) - (logit - e.shift[row]);
    }
  });
}

Values CrossEntropyGradient(const Backward& b) {
  const Value error = Softmax(b.x(0)) - Apply("OneHotLike", {b.x(1), b.like(0)});
  return {error * Reshape(b.dy(), {-1, 1})};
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

}  // namespace

OpList SoftmaxOps() {
  return {
      {.name = "Softmax",
       .infer = InferSoftmax,
       .kernel = SoftmaxKernel<false>,
       .gradient = Rule(kKeepOutputs, SoftmaxGradient)},
      {.name = "LogSoftmax",
       .infer = InferSoftmax,
       .kernel = SoftmaxKernel<true>,
       .gradient = Rule(kKeepOutputs, LogSoftmaxGradient)},
      {.name = "SparseSoftmaxCrossEntropyWithLogits",
       .infer = InferCrossEntropy,
       .kernel = CrossEntropyKernel,
       .gradient = Rule(kKeepInputs, CrossEntropyGradient)},
      {.name = "OneHotLike",
       .infer = [](const OpCall& call) -> Types { return {LabelledLogits(call, 1, 0)}; },
       .forward = OneHotForward,
       .first_outline = 1},
  };
}

Value Softmax(const Value& x) { return Apply("Softmax", {x}); }
Value LogSoftmax(const Value& x) { return Apply("LogSoftmax", {x}); }

Value SparseSoftmaxCrossEntropyWithLogits(const Value& logits, const Value& labels) {
  return Apply("SparseSoftmaxCrossEntropyWithLogits", {logits, labels});
}

}  // namespace gradpool::autodiff
