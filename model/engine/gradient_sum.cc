#include "model/engine/gradient_sum.h"

#include <algorithm>
#include <array>
#include <vector>

#include "tensor/kernels.h"

namespace gradpool {

ReducedGradient::ReducedGradient(const Layout::Entry& entry, GradientSum& sum, double divisor,
                                 bool densify, Executor& executor)
    : entry_(&entry), dense_(&sum.dense), divisor_(divisor), whole_(densify || !sum.dense.empty()) {
  if (entry.role == Layout::Role::kTable) {
    table_rows_ = std::make_unique<SortedRows>(sum.sparse);
    rows_.indices = table_rows_->indices();
  } else if (!sum.sparse.empty()) {
    rows_ = sum.sparse.Finish(executor);
    DropRowsOutOfRange();
  }
  size_ = whole_ ? NumElements(entry.shape) : rows_.indices.size() * entry.row_size;
}

// Indices in memory that a client shares may have changed since they were checked.
void ReducedGradient::DropRowsOutOfRange() {
  const auto indices = rows_.indices.values<int64_t>();
  const int64_t begin = std::ranges::lower_bound(indices, 0) - indices.begin();
  const int64_t end = std::ranges::lower_bound(indices, entry_->shape.front()) - indices.begin();
  rows_ = {rows_.indices.Rows(begin, end), rows_.values.Rows(begin, end)};
}

template <typename T>
void ReducedGradient::AddRows(size_t begin, std::span<T> out) const {
  const size_t row_size = entry_->row_size;
  const size_t end = begin + out.size();
  const auto indices = rows_.indices.values<int64_t>();
  size_t row =
      std::ranges::lower_bound(indices, static_cast<int64_t>(begin / row_size)) - indices.begin();
  for (; row < indices.size() && indices[row] * row_size < end; ++row) {
    const size_t start = indices[row] * row_size;
    const size_t from = std::max(start, begin);
    const std::byte* values = rows_.values.data() + (row * row_size + from - start) * sizeof(T);
    kernels::Accumulate(DTypeOf<T>(), values, T{1},
                        out.subspan(from - begin, std::min(start + row_size, end) - from));
  }
}

template <typename T>
double ReducedGradient::Compute(size_t begin, std::span<T> out) const {
  const auto divisor = static_cast<T>(divisor_);
  if (!dense_->empty() && rows_.values.size() == 0) {
    return kernels::Mean(dense_->terms(), begin, divisor, out);
  }
  std::byte* const bytes = std::as_writable_bytes(out).data();
  kernels::Term sum = {bytes, DTypeOf<T>(), 1};
  if (table_rows_) {
    if (const auto lone = table_rows_->LoneTerm())
      return kernels::Mean({&*lone, 1}, begin, divisor, out);
    const size_t row_size = entry_->row_size;
    table_rows_->Read(begin / row_size, (begin + out.size()) / row_size, bytes);
  } else if (!whole_) {
    sum.values = rows_.values.data() + begin * sizeof(T);
  } else {
    if (dense_->empty()) {
      std::ranges::fill(out, T{0});
    } else {
      kernels::Sum(dense_->terms(), begin, out);
    }
    if (rows_.values.size() > 0) AddRows(begin, out);
  }
  return kernels::Mean({&sum, 1}, 0, divisor, out);
}

double ReducedGradient::Read(const Blocks::Block& block, size_t unit, Reader reader) const {
  return VisitWideType(entry_->dtype, [&]<typename T>(T) {
    alignas(64) std::array<T, kCacheElements> small;
    std::vector<T> large(unit > small.size() ? unit : 0);
    const std::span<T> scratch = large.empty() ? std::span<T>(small) : std::span<T>(large);
    const size_t stride = scratch.size() / unit * unit;
    double squares = 0;
    for (size_t at = block.begin; at < block.end; at += stride) {
      const std::span<T> piece = scratch.first(std::min(stride, block.end - at));
      squares += Compute(at, piece);
      reader(at, piece.size(), std::as_bytes(piece).data());
    }
    return squares;
  });
}

}  // namespace gradpool
