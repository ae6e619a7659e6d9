// The arithmetic of IndexedSlices.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "gradpool/tensor.h"

namespace gradpool::autodiff {

// Throws unless `slices` has a dense shape, and float rows and indices that fit it.
void CheckSlices(const IndexedSlices& slices);

// Adds row i of `rows` to row indices[i] of `dense`, skipping negative indices. Requires float32 or
// float64, and indices below the number of rows of `dense`.
void AddRows(const Tensor& rows, std::span<const int64_t> indices, Tensor& dense);

// The same slices in order of index, with the rows of a repeated index summed.
IndexedSlices Coalesce(const IndexedSlices& slices);

// A sum of checked slices of one dense shape. A loop adds to it once an iteration, so it is kept as
// pieces of falling size, which makes n additions copy each row O(log n) times, not O(n).
class SparseSum {
 public:
  explicit SparseSum(IndexedSlices slices) { pieces_.push_back(std::move(slices)); }

  void Add(const SparseSum& other);
  void AddTo(Tensor& dense) const;
  IndexedSlices Joined() const;

 private:
  std::vector<IndexedSlices> pieces_;  // Never empty.
};

}  // namespace gradpool::autodiff
