// Sparse gradients, as ConditionalAccumulator needs them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "base/executor.h"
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
  };

  SparseKind(AccumulatorSpec spec, Executor& executor);

  absl::Status CheckType(const IndexedSlices& gradient) const;
  absl::StatusOr<Shape> Validate(const IndexedSlices& gradient) const;
  Sum NewSum() const;
  static size_t ByteSize(const IndexedSlices& gradient);
};

}  // namespace gradpool
