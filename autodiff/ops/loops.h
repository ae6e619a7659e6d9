// What the kernels share: picking an element type, and walking tensors whose shapes differ.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "autodiff/ops/infer.h"
#include "autodiff/ops/parallel.h"
#include "gradpool/tensor.h"
#include "tensor/kernels.h"

namespace gradpool::autodiff {

using Outputs = absl::Span<Tensor>;

// Calls `visitor(T{})`, where T is the C++ type of a dtype that `kAccept` allows.
template <Accept kAccept, typename Visitor>
void VisitAccepted(DType dtype, Visitor&& visitor) {
  static_assert(kAccept == Accept::kFloats || kAccept == Accept::kNumbers);
  if constexpr (kAccept == Accept::kNumbers) {
    if (dtype == DType::kInt32) return visitor(int32_t{});
    if (dtype == DType::kInt64) return visitor(int64_t{});
  }
  VisitWideType(dtype, visitor);
}

// The same number in a type whose arithmetic cannot overflow: integers become unsigned.
template <typename T>
auto Wrapping(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::make_unsigned_t<T>>(value);
  } else {
    return value;
  }
}

template <typename T>
const T* Elements(const Value& value) {
  return value.tensor().values<T>().data();
}

template <typename T>
T* Elements(Tensor& tensor) {
  return tensor.mutable_values<T>().data();
}

// How many elements apart the neighbours along each axis are.
using Strides = Shape;

Strides DenseStrides(const Shape& shape);
// Those of a dense tensor of `shape`, seen as one of rank `rank` to which it is broadcast.
Strides BroadcastStrides(const Shape& shape, size_t rank);

// A run of positions: in operand k, the i-th of them is element offset[k] + i * stride[k].
struct Run {
  static constexpr size_t kMaxOperands = 4;

  int64_t length = 1;
  std::array<int64_t, kMaxOperands> offset = {};
  std::array<int64_t, kMaxOperands> stride = {};
};
using RunVisitor = absl::FunctionRef<void(const Run&)>;

// Visits every position of `shape` in order, in runs as long as the operands' strides allow.
void ForEachRun(const Shape& shape, absl::Span<const Strides> operands, RunVisitor visit);

// The same for dense operands that broadcast to the first. In a run, every stride is 0 or 1.
void ForEachBroadcastRun(std::initializer_list<const Tensor*> operands, RunVisitor visit);

// As those two, but in any order and perhaps on several threads, as ParallelFor has it.
void ForEachRunInParallel(const Shape& shape, absl::Span<const Strides> operands, int64_t cost,
                          RunVisitor visit);
void ForEachBroadcastRunInParallel(std::initializer_list<const Tensor*> operands, RunVisitor visit);

// Calls `visit(row, width)` in that way for each row along the last axis, unless they are empty.
// `cost` is an element's.
template <typename Visit>
void ForEachRow(const Tensor& tensor, int64_t cost, Visit visit) {
  if (tensor.size() == 0) return;
  const int64_t width = tensor.shape().back();
  ParallelFor(tensor.size() / width, width * std::min(cost, kTaskCost),
              [&](int64_t begin, int64_t end) {
                for (int64_t row = begin; row < end; ++row) visit(row, width);
              });
}

// A place in a tensor, and the steps from it.
struct View {
  int64_t offset;
  Strides strides;
};

// Copies a block of `shape` between tensors of one dtype.
void CopyBlock(const Shape& shape, const Tensor& from, const View& source, Tensor& to,
               const View& target);

}  // namespace gradpool::autodiff
