// What a step's pushes add up to, for one variable or table.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "accumulator/dense_sum.h"
#include "accumulator/row_sum.h"
#include "model/layout.h"
#include "tensor/blocks.h"

namespace gradpool {

// The terms, while pushes arrive.
struct GradientSum {
  bool empty() const { return dense.empty() && sparse.empty(); }

  DenseSum dense;  // For an assigned buffer, its one term is the value, of any dtype.
  RowSum sparse;
  double weight = 0;  // Of the pushes that named it.
};

// The finished sum, divided. Its elements are computed as they are read, a cache's worth at a time,
// so that the last addition, the mean, the norm and the optimizer share one pass over memory.
//
// The elements are those of the whole variable, or of the named rows one after another.
class ReducedGradient {
 public:
  // Gets `count` elements in the wide type, from position `begin` on.
  using Reader = absl::FunctionRef<void(size_t begin, size_t count, const std::byte* values)>;

  // Takes the terms from `sum`, which has some, and must outlive this. If `densify`, rows that no
  // slices name are there as zeros.
  ReducedGradient(const Layout::Entry& entry, GradientSum& sum, double divisor, bool densify,
                  Executor& executor);

  // The named rows, in order. Null if the elements are those of the whole variable.
  const Tensor* indices() const { return whole_ ? nullptr : &rows_.indices; }
  size_t size() const { return size_; }

  // Hands `reader` a block's elements in pieces that are multiples of `unit`, and returns the sum
  // of their squares. For a table, `unit` is a row. Thread-safe.
  double Read(const Blocks::Block& block, size_t unit, Reader reader) const;

 private:
  void DropRowsOutOfRange();
  // Returns the sum of the squares.
  template <typename T>
  double Compute(size_t begin, std::span<T> out) const;
  template <typename T>
  void AddRows(size_t begin, std::span<T> out) const;

  const Layout::Entry* entry_;
  const DenseSum* dense_;
  RowSum::Rows rows_;  // For a table, only the indices.
  std::unique_ptr<const SortedRows> table_rows_;
  double divisor_;
  bool whole_;
  size_t size_;
};

}  // namespace gradpool
