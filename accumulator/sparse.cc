#include "accumulator/sparse.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/status.h"
#include "tensor/blocks.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

// Whether `shape` has at least the declared rank, and each known dimension from `first` on.
bool StartsWith(const Shape& shape, const PartialShape& declared, size_t first) {
  if (!declared.has_rank()) return true;
  const Shape& dims = declared.dims();
  if (shape.size() < dims.size()) return false;
  for (size_t i = first; i < dims.size(); ++i) {
    if (dims[i] != kUnknownDim && dims[i] != shape[i]) return false;
  }
  return true;
}

void DivideByCounts(RowSum::Rows& rows, Executor& executor) {
  if (rows.values.size() == 0) return;
  const size_t row_size = rows.values.size() / rows.counts.size();
  Blocks blocks;
  blocks.Add(0, rows.values.size(), row_size);
  VisitWideType(rows.values.dtype(), [&]<typename T>(T) {
    blocks.Run(executor, [&](const Blocks::Block& block) {
      for (size_t row = block.begin / row_size; row * row_size < block.end; ++row) {
        if (rows.counts[row] == 1) continue;
        kernels::Divide(rows.values.mutable_values<T>().subspan(row * row_size, row_size),
                        static_cast<T>(rows.counts[row]));
      }
    });
  });
}

}  // namespace

SparseKind::Sum::Sum(const SparseKind& kind)
    : dtype_(kind.spec_.dtype),
      reduction_(kind.spec_.reduction),
      declared_rows_(kind.declared_rows()),
      executor_(kind.executor_) {}

void SparseKind::Sum::Add(IndexedSlices gradient, bool closed) {
  sum_.Add(std::move(gradient), 1);
  if (!closed) sum_.Settle(*executor_);
}

size_t SparseKind::Sum::byte_size() const { return sum_.byte_size(); }

IndexedSlices SparseKind::Sum::Finish() {
  RowSum::Rows rows = sum_.Finish(*executor_);
  if (reduction_ == Reduction::kMean) DivideByCounts(rows, *executor_);
  Shape dense_shape = rows.values.shape();
  dense_shape[0] = declared_rows_;
  return {std::move(rows.indices), rows.values.Cast(dtype_), std::move(dense_shape)};
}

void SparseKind::Sum::Save(SavedAccumulator& saved) const {
  RowSum::Rows rows = RowSum(sum_).Finish(*executor_);
  saved.sum = std::move(rows.values);
  saved.indices = std::move(rows.indices);
  saved.row_counts = Tensor::Vector(rows.counts);
}

SparseKind::SparseKind(AccumulatorSpec spec, Executor& executor)
    : spec_(std::move(spec)), executor_(&executor) {}

absl::Status SparseKind::CheckType(const IndexedSlices& gradient) const {
  if (gradient.values.dtype() == spec_.dtype) return absl::OkStatus();
  return InvalidArgument("this gradient's values are %s, and must be %s",
                         DTypeName(gradient.values.dtype()), DTypeName(spec_.dtype));
}

absl::StatusOr<Shape> SparseKind::Validate(const IndexedSlices& gradient) const {
  GP_RETURN_IF_ERROR(CheckRowPerIndex(gradient));
  const Shape& shape = gradient.values.shape();
  if (!StartsWith(shape, spec_.shape, 1)) {
    return InvalidArgument("the values have shape %s, and must be rows of shape %s",
                           ToString(shape), ToString(spec_.shape));
  }
  int64_t rows = declared_rows();
  if (gradient.dense_shape) {
    const Shape& dense_shape = *gradient.dense_shape;
    if (!StartsWith(dense_shape, spec_.shape, 0)) {
      return InvalidArgument("dense_shape is %s, and must begin with %s", ToString(dense_shape),
                             ToString(spec_.shape));
    }
    if (!dense_shape.empty()) rows = dense_shape[0];
    if (!dense_shape.empty() && rows < 0) {
      return InvalidArgument("dense_shape is %s, and cannot have a negative number of rows",
                             ToString(dense_shape));
    }
  }
  GP_RETURN_IF_ERROR(CheckIndices(gradient.indices, rows));
  return Shape(shape.begin() + 1, shape.end());
}

SparseKind::Sum SparseKind::NewSum() const { return Sum(*this); }

absl::StatusOr<std::pair<SparseKind::Sum, Shape>> SparseKind::Restore(
    SavedAccumulator saved) const {
  GP_ASSIGN_OR_RETURN(Shape shape, Validate({saved.indices, saved.sum}));
  const auto indices = saved.indices.values<int64_t>();
  if (std::ranges::adjacent_find(indices, std::greater_equal()) != indices.end()) {
    return InvalidArgument("the indices must be sorted and unique");
  }
  if (Describe(saved.row_counts) != Describe(saved.indices)) {
    return InvalidArgument("the rows' counts are %s, and must be %s", Describe(saved.row_counts),
                           Describe(saved.indices));
  }
  const auto counts = saved.row_counts.values<int64_t>();
  if (std::ranges::any_of(counts, [&](int64_t n) { return n < 1 || n > saved.count; })) {
    return InvalidArgument("each row's count must be 1 to %d", saved.count);
  }
  Sum sum = NewSum();
  sum.sum_.StartFrom(
      {std::move(saved.indices), std::move(saved.sum), {counts.begin(), counts.end()}});
  return std::pair(std::move(sum), std::move(shape));
}

size_t SparseKind::ByteSize(const IndexedSlices& gradient) {
  return gradient.indices.byte_size() + gradient.values.byte_size();
}

int64_t SparseKind::declared_rows() const {
  return spec_.shape.has_rank() && !spec_.shape.dims().empty() ? spec_.shape.dims()[0]
                                                               : kUnknownDim;
}

}  // namespace gradpool
