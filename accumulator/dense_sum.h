// A weighted sum of tensors that is computed as late as possible.
#pragma once

#include <cstddef>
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
// The terms are floats of one shape and one wide type. Read and FoldRange may run on several
// threads at once, for different elements.
class DenseSum {
 public:
  void Add(Tensor values, double scale) { terms_.push_back({std::move(values), scale}); }

  bool empty() const { return terms_.empty(); }
  size_t num_terms() const { return terms_.size(); }
  // Requires a term.
  const Tensor& first() const { return terms_.front().values; }

  // Whether the first term's memory can hold the sum.
  bool CanFoldInPlace() const;

  // Replaces the terms by their sum, in the wide type: BeginFold, FoldRange for every element, then
  // EndFold. `in_place` requires CanFoldInPlace().
  void BeginFold(bool in_place);
  void FoldRange(size_t begin, size_t end);
  void EndFold();

  // Sets `out` to the sum's elements from `begin` on. It may be those very elements of first().
  template <typename T>
  void Read(size_t begin, std::span<T> out) const {
    for (const Term& term : terms_) {
      const DType dtype = term.values.dtype();
      const std::byte* in = term.values.data() + begin * SizeOf(dtype);
      if (&term != terms_.data()) {
        kernels::Accumulate(dtype, in, static_cast<T>(term.scale), out);
      } else if (term.scale != 1 || in != std::as_bytes(out).data()) {
        kernels::Load(dtype, in, static_cast<T>(term.scale), out);
      }
    }
  }

 private:
  struct Term {
    Tensor values;
    double scale;
  };

  absl::InlinedVector<Term, 2> terms_;
  Tensor folded_;  // Between BeginFold and EndFold.
};

}  // namespace gradpool
