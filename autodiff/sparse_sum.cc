#include "autodiff/sparse_sum.h"

#include <algorithm>

#include "autodiff/fail.h"
#include "autodiff/types.h"
#include "tensor/kernels.h"

namespace gradpool::autodiff {
namespace {

Shape WithRows(Shape shape, int64_t rows) {
  shape[0] = rows;
  return shape;
}

IndexedSlices Join(std::span<const IndexedSlices> pieces) {
  if (pieces.size() == 1) return pieces[0];
  int64_t rows = 0;
  for (const IndexedSlices& piece : pieces) rows += piece.indices.size();
  const Tensor& first = pieces[0].values;
  IndexedSlices joined{Tensor::Uninitialized(DType::kInt64, {rows}),
                       Tensor::Uninitialized(first.dtype(), WithRows(first.shape(), rows)),
                       pieces[0].dense_shape};
  std::byte* indices = joined.indices.mutable_data();
  std::byte* values = joined.values.mutable_data();
  for (const IndexedSlices& piece : pieces) {
    indices = std::copy_n(piece.indices.data(), piece.indices.byte_size(), indices);
    values = std::copy_n(piece.values.data(), piece.values.byte_size(), values);
  }
  // This bounds a sum by a small multiple of its dense size, however many terms it has.
  return rows > 2 * joined.dense_shape->front() ? Coalesce(joined) : joined;
}

}  // namespace

void CheckSlices(const IndexedSlices& slices) {
  const auto& [indices, values, dense_shape] = slices;
  if (!dense_shape) Fail("slices need a dense_shape to be a value");
  OrThrow(ByteSize(values.dtype(), *dense_shape));
  if (!IsFloat(values.dtype())) {
    Fail("slices must be floats, but these are %s", DTypeName(values.dtype()));
  }
  if (indices.dtype() != DType::kInt64 || indices.rank() != 1) {
    Fail("the indices of slices must be int64 of rank 1, but these are %s", Describe(indices));
  }
  if (dense_shape->empty() || values.shape() != WithRows(*dense_shape, indices.size())) {
    Fail("values %s are not %d rows of a tensor of shape %s", Describe(values), indices.size(),
         ToString(*dense_shape));
  }
  if (indices.is_outline() || values.is_outline()) Fail("these slices have no elements");
  for (const int64_t index : indices.values<int64_t>()) {
    if (index < 0 || index >= dense_shape->front()) {
      Fail("index %d is not a row of a tensor of shape %s", index, ToString(*dense_shape));
    }
  }
}

void AddRows(const Tensor& rows, std::span<const int64_t> indices, Tensor& dense) {
  if (rows.size() == 0) return;
  const size_t width = rows.size() / indices.size();
  VisitWideType(dense.dtype(), [&]<typename T>(T) {
    const T* row = rows.values<T>().data();
    for (const int64_t index : indices) {
      if (index >= 0) {
        T* sum = dense.mutable_values<T>().data() + index * width;
        for (size_t i = 0; i < width; ++i) sum[i] += row[i];
      }
      row += width;
    }
  });
}

IndexedSlices Coalesce(const IndexedSlices& slices) {
  const auto indices = slices.indices.values<int64_t>();
  std::vector<int64_t> unique(indices.begin(), indices.end());
  std::ranges::sort(unique);
  unique.erase(std::unique(unique.begin(), unique.end()), unique.end());
  std::vector<int64_t> places(indices.size());
  for (size_t i = 0; i < indices.size(); ++i) {
    places[i] = std::ranges::lower_bound(unique, indices[i]) - unique.begin();
  }
  const DType dtype = slices.values.dtype();
  Tensor sums = Tensor::Zeros(WideType(dtype), WithRows(slices.values.shape(), std::ssize(unique)));
  AddRows(slices.values.Cast(sums.dtype()), places, sums);
  return {Tensor::Vector(unique), sums.Cast(dtype), slices.dense_shape};
}

void SparseSum::Add(const SparseSum& other) {
  for (const IndexedSlices& piece : other.pieces_) {
    pieces_.push_back(piece);
    while (pieces_.size() > 1 &&
           pieces_[pieces_.size() - 2].indices.size() <= 2 * pieces_.back().indices.size()) {
      IndexedSlices joined = Join(std::span(pieces_).last(2));
      pieces_.pop_back();
      pieces_.back() = std::move(joined);
    }
  }
}

void SparseSum::AddTo(Tensor& dense) const {
  // There is no arithmetic in 16 bits, so those are summed in float32 and rounded at the end.
  const DType dtype = dense.dtype();
  dense = dense.Cast(WideType(dtype));
  for (const IndexedSlices& piece : pieces_) {
    AddRows(piece.values.Cast(dense.dtype()), piece.indices.values<int64_t>(), dense);
  }
  dense = dense.Cast(dtype);
}

IndexedSlices SparseSum::Joined() const { return Join(pieces_); }

}  // namespace gradpool::autodiff
