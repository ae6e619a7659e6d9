// Sparse gradients, as ConditionalAccumulator needs them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/status/statusor.h"
#include "accumulator/row_sum.h"
#include "accumulator/saved.h"
#include "base/threads/executor.h"
#include "gradpool/spec.h"

namespace gradpool {

class SparseKind {
 public:
  using Gradient = IndexedSlices;

  // Not thread-safe.
  class Sum {
   public:
    void Add(IndexedSlices gradient, bool closed);
    size_t byte_size() const;
    // The mean or the sum, coalesced, in the dtype. Call it once, after at least one Add.
    IndexedSlices Finish();
    // Sets the tensors of `saved`, which later calls leave alone. Requires an Add.
    void Save(SavedAccumulator& saved) const;

   private:
    friend class SparseKind;
    explicit Sum(const SparseKind& kind);

    DType dtype_;
    Reduction reduction_;
    int64_t declared_rows_;
    Executor* executor_;
    RowSum sum_;
  };

  SparseKind(AccumulatorSpec spec, Executor& executor);

  absl::Status CheckType(const IndexedSlices& gradient) const;
  // Returns the shape of a row.
  absl::StatusOr<Shape> Validate(const IndexedSlices& gradient) const;
  Sum NewSum() const;
  // The inverse of Sum::Save, and what Validate returned for its gradients. Checks the tensors.
  absl::StatusOr<std::pair<Sum, Shape>> Restore(SavedAccumulator saved) const;
  static size_t ByteSize(const IndexedSlices& gradient);

 private:
  int64_t declared_rows() const;  // Or kUnknownDim.

  AccumulatorSpec spec_;
  Executor* executor_;
};

}  // namespace gradpool
