// Dense gradients, as ConditionalAccumulator needs them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "base/executor.h"
#include "gradpool/spec.h"

namespace gradpool {

class DenseKind {
 public:
  using Gradient = Tensor;

  // Not thread-safe.
  class Sum {
   public:
    // The first gradient is assigned: if it is exclusive and of its wide type, it becomes the sum.
    void Add(Tensor gradient, bool closed);
    size_t byte_size() const;
    // The mean or the sum, in the accumulator's dtype. Call it once, after at least one Add.
    Tensor Finish();
  };

  DenseKind(AccumulatorSpec spec, Executor& executor);

  absl::Status CheckType(const Tensor& gradient) const;
  absl::StatusOr<Shape> Validate(const Tensor& gradient) const;
  Sum NewSum() const;
  static size_t ByteSize(const Tensor& gradient);
};

}  // namespace gradpool
