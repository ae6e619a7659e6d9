// The optimizers' loops, in the widest vector instructions that this CPU has.
#pragma once

#include <array>
#include <cstddef>
#include <span>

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
  // How many bytes after these weights and slots lie some that are needed soon, and so are fetched.
  std::ptrdiff_t ahead;
};

// The next update of a variable or table with this tally. `global_step` sets the schedule's factor.
RuleAtStep PrepareUpdate(const Rule& rule, int64_t global_step, const Tally& before);

// An element keeps its old weight and state if any of the new ones would not be finite, the weight
// in `dtype`. State that has decayed below the normal numbers, which are many times as fast,
// becomes 0. There is at least one run, and they agree in `dtype`, `starts_momentum` and which
// slots are null.
void UpdateElements(const RuleAtStep& rule, std::span<const Elements> runs);

}  // namespace gradpool
