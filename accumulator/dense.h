// Dense gradients, as ConditionalAccumulator needs them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/status/statusor.h"
#include "accumulator/dense_sum.h"
#include "accumulator/saved.h"
#include "base/threads/executor.h"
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
    // Sets the tensors of `saved`, which later calls leave alone. Requires an Add.
    void Save(SavedAccumulator& saved) const;

   private:
    friend class DenseKind;
    Sum(Reduction reduction, Executor& executor) : reduction_(reduction), executor_(&executor) {}

    Reduction reduction_;
    Executor* executor_;
    DType dtype_ = DType::kFloat32;
    DenseSum sum_;
    int64_t count_ = 0;
  };

  DenseKind(AccumulatorSpec spec, Executor& executor);

  absl::Status CheckType(const Tensor& gradient) const;
  absl::StatusOr<Shape> Validate(const Tensor& gradient) const;
  Sum NewSum() const;
  // The inverse of Sum::Save, and what Validate returned for its gradients. Checks the tensors.
  absl::StatusOr<std::pair<Sum, Shape>> Restore(SavedAccumulator saved) const;
  static size_t ByteSize(const Tensor& gradient);

 private:
  AccumulatorSpec spec_;
  Executor* executor_;
};

}  // namespace gradpool
