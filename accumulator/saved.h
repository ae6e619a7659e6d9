// A bare accumulator on its way to or from a checkpoint.
#pragma once

#include <cstdint>

#include "gradpool/spec.h"
#include "gradpool/tensor.h"

namespace gradpool {

struct SavedAccumulator {
  bool sparse = false;
  AccumulatorSpec spec;
  int64_t step = 0;
  int64_t count = 0;  // Of the gradients in the sum. At 0 the tensors mean nothing.
  Tensor sum;         // In the wide type, and not divided. If sparse, a row for each index.
  Tensor indices;     // If sparse: int64, sorted and unique.
  Tensor row_counts;  // If sparse: int64, how many gradients named each row.
  int64_t accepted = 0;
  int64_t stale = 0;
};

}  // namespace gradpool
