#include "model/gradient_sum.h"

#include <algorithm>
#include <array>
#include <vector>

#include "tensor/kernels.h"

namespace gradpool {

ReducedGradient::ReducedGradient(const Layout::Entry& entry, GradientSum& sum, double divisor,
                                 bool densify, Executor& executor)
    : entry_(&entry), dense_(&sum.dense), divisor_(divisor), whole_(densify || !sum.dense.empty()) {
  if (!sum.sparse.empty()) rows_ = sum.sparse.Finish(executor);
  if (!rows_.counts.empty() && entry.role != Layout::Role::kTable) DropRowsOutOfRange();
  size_ = whole_ ? NumElements(entry.shape) : rows_.values.size();
}

// Indices in memory that a client shares may have changed since they were checked.
void ReducedGradient::DropRowsOutOfRange() {
  const auto indices = rows_.indices.values<int64_t>();
  const int64_t begin = std::ranges::lower_bound(indices, 0) - indices.begin();
  const int64_t end = std::ranges::lower_bound(indices, entry_->shape.front()) - indices.begin();
  rows_ = {rows_.indices.Rows(begin, end), rows_.values.Rows(begin, end)};
}

template <typename T>
void ReducedGradient::Compute(size_t begin, std::span<T> out) const {
  const auto row_values = [&](size_t at) { return rows_.values.data() + at * sizeof(T); };
  if (!whole_) {
    kernels::Load(DTypeOf<T>(), row_values(begin), T{1}, out);
  } else if (dense_->empty()) {
    std::ranges::fill(out, T{0});
  } else {
    dense_->Read(begin, out);
  }
  if (whole_ && rows_.values.size() > 0) {
    const size_t row_size = entry_->row_size;
    const size_t end = begin + out.size();
    const auto indices = rows_.indices.values<int64_t>();
    size_t row =
        std::ranges::lower_bound(indices, static_cast<int64_t>(begin / row_size)) - indices.begin();
    for (; row < indices.size() && indices[row] * row_size < end; ++row) {
      const size_t start = indices[row] * row_size;
      const size_t from = std::max(start, begin);
      kernels::Accumulate(DTypeOf<T>(), row_values(row * row_size + from - start), T{1},
                          out.subspan(from - begin, std::min(start + row_size, end) - from));
    }
  }
  if (divisor_ != 1) kernels::Divide(out, static_cast<T>(divisor_));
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
      Compute(at, piece);
      squares += kernels::SumOfSquares(piece);
      reader(at, piece.size(), std::as_bytes(piece).data());
    }
    return squares;
  });
}

}  // namespace gradpool
