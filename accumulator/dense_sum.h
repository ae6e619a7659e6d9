// A weighted sum of tensors that is computed as late as possible.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "gradpool/tensor.h"
#include "tensor/kernels.h"

namespace gradpool {

// Add only records a term. The terms are then either folded into one, to free their memory, or read
// a few elements at a time by whoever uses the sum, which saves a pass over memory. Both give the
// same bits.
//
// The terms are floats of one shape and one wide type. FoldRange may run on several threads at
// once, for different elements.
class DenseSum {
 public:
  void Add(Tensor values, double scale) {
    terms_.push_back({values.data(), values.dtype(), scale});
    tensors_.push_back(std::move(values));
  }

  bool empty() const { return terms_.empty(); }
  // For kernels::Sum and kernels::Mean.
  std::span<const kernels::Term> terms() const { return terms_; }
  size_t num_terms() const { return terms_.size(); }
  // Requires a term.
  const Tensor& first() const { return tensors_.front(); }

  // Whether nobody else can see or change any of the terms.
  bool IsExclusive() const;
  // Whether the first term's memory can hold the sum.
  bool CanFoldInPlace() const;

  // Replaces the terms by their sum, in the wide type: BeginFold, FoldRange for every element, then
  // EndFold. `in_place` requires CanFoldInPlace().
  void BeginFold(bool in_place);
  void FoldRange(size_t begin, size_t end);
  void EndFold();

 private:
  absl::InlinedVector<kernels::Term, 4> terms_;
  absl::InlinedVector<Tensor, 4> tensors_;  // Those that `terms_` point into.
  std::optional<Tensor> folded_;            // During a fold that is not in place.
};

}  // namespace gradpool
