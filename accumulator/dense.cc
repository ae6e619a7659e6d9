#include "accumulator/dense.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/status.h"
#include "tensor/blocks.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

void Fold(DenseSum& sum, bool in_place, Executor& executor) {
  Blocks blocks;
  blocks.Add(0, sum.first().size());
  sum.BeginFold(in_place);
  blocks.Run(executor, [&](const auto& block) { sum.FoldRange(block.begin, block.end); });
  sum.EndFold();
}

}  // namespace

void DenseKind::Sum::Add(Tensor gradient, bool closed) {
  dtype_ = gradient.dtype();
  ++count_;
  sum_.Add(std::move(gradient), 1);
  if (closed) return;
  const bool in_place = sum_.CanFoldInPlace();
  if (in_place && sum_.num_terms() == 1) return;
  Fold(sum_, in_place, *executor_);
}

size_t DenseKind::Sum::byte_size() const { return sum_.empty() ? 0 : sum_.first().byte_size(); }

Tensor DenseKind::Sum::Finish() {
  const Tensor& first = sum_.first();
  const bool reusable = first.dtype() == dtype_ && first.IsExclusive();
  Tensor result = reusable ? first : Tensor::Uninitialized(dtype_, first.shape());
  Blocks blocks;
  if (!reusable || count_ > 1) blocks.Add(0, result.size());
  VisitWideType(dtype_, [&]<typename T>(T) {
    blocks.Run(*executor_, [&](const Blocks::Block& block) {
      std::array<T, kCacheElements> scratch;
      const bool wide = dtype_ == DTypeOf<T>();
      for (size_t at = block.begin; at < block.end; at += kCacheElements) {
        std::byte* out = result.mutable_data() + at * SizeOf(dtype_);
        const std::span<T> part(wide ? reinterpret_cast<T*>(out) : scratch.data(),
                                std::min(kCacheElements, block.end - at));
        kernels::Sum(sum_.terms(), at, part);
        if (reduction_ == Reduction::kMean) kernels::Divide(part, static_cast<T>(count_));
        if (!wide) kernels::Store(part, dtype_, out);
      }
    });
  });
  sum_ = {};
  return result;
}

void DenseKind::Sum::Save(SavedAccumulator& saved) const {
  // A sum that is shared is not added to in place.
  if (sum_.num_terms() == 1 && sum_.CanFoldInPlace()) {
    saved.sum = sum_.first();
    return;
  }
  DenseSum copy = sum_;
  Fold(copy, /*in_place=*/false, *executor_);
  saved.sum = copy.first();
}

DenseKind::DenseKind(AccumulatorSpec spec, Executor& executor)
    : spec_(std::move(spec)), executor_(&executor) {}

absl::Status DenseKind::CheckType(const Tensor& gradient) const {
  if (gradient.dtype() == spec_.dtype) return absl::OkStatus();
  return InvalidArgument("this gradient is %s, and must be %s", DTypeName(gradient.dtype()),
                         DTypeName(spec_.dtype));
}

absl::StatusOr<Shape> DenseKind::Validate(const Tensor& gradient) const {
  if (spec_.shape.Admits(gradient.shape())) return gradient.shape();
  return InvalidArgument("this gradient has shape %s, and must have shape %s",
                         ToString(gradient.shape()), ToString(spec_.shape));
}

DenseKind::Sum DenseKind::NewSum() const { return {spec_.reduction, *executor_}; }

absl::StatusOr<std::pair<DenseKind::Sum, Shape>> DenseKind::Restore(SavedAccumulator saved) const {
  GP_ASSIGN_OR_RETURN(Shape shape, Validate(saved.sum));
  Sum sum = NewSum();
  sum.dtype_ = spec_.dtype;
  sum.count_ = saved.count;
  sum.sum_.Add(std::move(saved.sum), 1);
  return std::pair(std::move(sum), std::move(shape));
}

size_t DenseKind::ByteSize(const Tensor& gradient) { return gradient.byte_size(); }

}  // namespace gradpool
