#include "autodiff/ops/loops.h"

#include <algorithm>

namespace gradpool::autodiff {
namespace {

auto StridesOfBroadcast(std::initializer_list<const Tensor*> operands) {
  const int rank = (*operands.begin())->rank();
  absl::InlinedVector<Strides, Run::kMaxOperands> strides;
  for (const Tensor* t : operands) strides.push_back(BroadcastStrides(t->shape(), rank));
  return strides;
}

using Offsets = decltype(Run::offset);

void ForEachRunFrom(const Offsets& origin, const Shape& shape, absl::Span<const Strides> operands,
                    RunVisitor visit) {
  if (NumElements(shape) == 0) return;
  // Innermost first, leaving out axes of length 1 and merging those that every operand can.
  absl::InlinedVector<Run, 4> axes;
  for (size_t i = shape.size(); i-- > 0;) {
    if (shape[i] == 1) continue;
    Run axis{.length = shape[i]};
    bool continues = !axes.empty();
    for (size_t k = 0; k < operands.size(); ++k) {
      axis.stride[k] = operands[k][i];
      continues = continues && axis.stride[k] == axes.back().stride[k] * axes.back().length;
    }
    if (continues) {
      axes.back().length *= axis.length;
    } else {
      axes.push_back(axis);
    }
  }
  Run run = axes.empty() ? Run{} : axes[0];
  run.offset = origin;
  Shape position(axes.size(), 0);
  while (true) {
    visit(run);
    size_t i = 1;
    for (; i < axes.size(); ++i) {
      const bool wraps = ++position[i] == axes[i].length;
      const int64_t steps = wraps ? 1 - axes[i].length : 1;
      for (size_t k = 0; k < Run::kMaxOperands; ++k) run.offset[k] += steps * axes[i].stride[k];
      if (!wraps) break;
      position[i] = 0;
    }
    if (i >= axes.size()) return;
  }
}

}  // namespace

Strides DenseStrides(const Shape& shape) {
  Strides strides(shape.size(), 1);
  for (size_t i = shape.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * shape[i - 1];
  return strides;
}

Strides BroadcastStrides(const Shape& shape, size_t rank) {
  Strides strides = DenseStrides(shape);
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 1) strides[i] = 0;
  }
  strides.insert(strides.begin(), rank - shape.size(), 0);
  return strides;
}

void ForEachRun(const Shape& shape, absl::Span<const Strides> operands, RunVisitor visit) {
  ForEachRunFrom({}, shape, operands, visit);
}

void ForEachBroadcastRun(std::initializer_list<const Tensor*> operands, RunVisitor visit) {
  const Tensor& whole = **operands.begin();
  const auto is_flat = [&](const Tensor* t) { return t->size() == whole.size() || t->size() == 1; };
  if (whole.size() > 0 && std::ranges::all_of(operands, is_flat)) {
    Run run{.length = whole.size()};
    std::ranges::transform(operands, run.stride.begin(),
                           [&](const Tensor* t) { return t->size() == whole.size() ? 1 : 0; });
    return visit(run);
  }
  ForEachRun(whole.shape(), StridesOfBroadcast(operands), visit);
}

void ForEachRunInParallel(const Shape& shape, absl::Span<const Strides> operands, int64_t cost,
                          RunVisitor visit) {
  const size_t axis = std::ranges::find_if(shape, [](int64_t d) { return d > 1; }) - shape.begin();
  if (axis == shape.size()) return ForEachRun(shape, operands, visit);
  const int64_t slab = std::min(NumElements(shape) / shape[axis], kTaskCost);
  ParallelFor(shape[axis], slab * std::min(cost, kTaskCost), [&](int64_t begin, int64_t end) {
    Shape part = shape;
    part[axis] = end - begin;
    Offsets origin = {};
    for (size_t k = 0; k < operands.size(); ++k) origin[k] = begin * operands[k][axis];
    ForEachRunFrom(origin, part, operands, visit);
  });
}

void ForEachBroadcastRunInParallel(std::initializer_list<const Tensor*> operands,
                                   RunVisitor visit) {
  const Tensor& whole = **operands.begin();
  if (whole.size() <= kTaskCost) return ForEachBroadcastRun(operands, visit);
  ForEachRunInParallel(whole.shape(), StridesOfBroadcast(operands), 1, visit);
}

void CopyBlock(const Shape& shape, const Tensor& from, const View& source, Tensor& to,
               const View& target) {
  if (NumElements(shape) == 0) return;
  VisitDType(from.dtype(), [&]<typename T>(T) {
    const T* first_in = from.values<T>().data() + source.offset;
    T* first_out = Elements<T>(to) + target.offset;
    // Runs of whole rows, since a visit costs as much as copying a short row does.
    constexpr int64_t kShortestRow = 8;
    if (shape.size() > 1 && shape.back() >= kShortestRow && source.strides.back() == 1 &&
        target.strides.back() == 1) {
      const int64_t width = shape.back();
      const auto copy_rows = [=](const Run& run) {
        for (int64_t i = 0; i < run.length; ++i) {
          std::copy_n(first_in + run.offset[0] + i * run.stride[0], width,
                      first_out + run.offset[1] + i * run.stride[1]);
        }
      };
      return ForEachRunInParallel(Shape(shape.begin(), shape.end() - 1),
                                  {source.strides, target.strides}, width, copy_rows);
    }
    ForEachRunInParallel(shape, {source.strides, target.strides}, 1, [=](const Run& run) {
      const T* in = first_in + run.offset[0];
      T* out = first_out + run.offset[1];
      const int64_t in_step = run.stride[0];
      const int64_t out_step = run.stride[1];
      if (out_step == 1 && in_step == 1) {
        std::copy_n(in, run.length, out);
      } else if (out_step == 1 && in_step == 0) {
        std::fill_n(out, run.length, *in);
      } else {
        for (int64_t i = 0; i < run.length; ++i) out[i * out_step] = in[i * in_step];
      }
    });
  });
}

}  // namespace gradpool::autodiff
