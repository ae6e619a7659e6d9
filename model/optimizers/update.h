// The optimizers' loops, in the widest vector instructions that this CPU has.
#pragma once

#include <array>
#include <cstddef>

#include "gradpool/dtype.h"
#include "model/optimizers/rule.h"

namespace gradpool {

// Consecutive weights and what goes with them, all in the wide type of `dtype`. Under a row-wise
// rule they are one row.
struct Elements {
  DType dtype;
  size_t count;
  const std::byte* gradient;
  const std::byte* old_weights;
  std::byte* weights;                       // May be `old_weights`.
  std::array<std::byte*, kMaxSlots> slots;  // Null where the rule has none.
  bool starts_momentum;                     // SGD's buffer becomes the gradient, undamped.
};

// An element keeps its old weight and state if any of the new ones would not be finite, the weight
// in `dtype`. State that has decayed below the normal numbers, which are many times as fast,
// becomes 0.
void UpdateElements(const RuleAtStep& rule, const Elements& elements);

}  // namespace gradpool
