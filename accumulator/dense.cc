#include "accumulator/dense.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/status.h"
#include "tensor/blocks.h"
#include "tensor/kernels.h"

namespace gradpool {

void DenseKind::Sum::Add(Tensor gradient, bool closed) {
  dtype_ = gradient.dtype();
  ++count_;
  sum_.Add(std::move(gradient), 1);
  if (closed) return;
  const bool in_place = sum_.CanFoldInPlace();
  if (in_place && sum_.num_terms() == 1) return;

  Blocks blocks;
  blocks.Add(0, sum_.first().size());
  sum_.BeginFold(in_place);
  blocks.Run(*executor_, [&](const auto& block) { sum_.FoldRange(block.begin, block.end); });
  sum_.EndFold();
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
        sum_.Read(at, part);
        if (reduction_ == Reduction::kMean) kernels::Divide(part, static_cast<T>(count_));
        if (!wide) kernels::Store(part, dtype_, out);
      }
    });
  });
  sum_ = {};
  return result;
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

size_t DenseKind::ByteSize(const Tensor& gradient) { return gradient.byte_size(); }

}  // namespace gradpool
