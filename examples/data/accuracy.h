#pragma once

#include <cstdint>

#include "gradpool/tensor.h"

namespace gradpool::examples {

// How many rows of `logits` (float32 [n, classes]) are largest at their label (int32 [n]).
int64_t CountCorrect(const Tensor& logits, const Tensor& labels);

// The same as a fraction of n.
double Accuracy(const Tensor& logits, const Tensor& labels);

}  // namespace gradpool::examples
