// An optimizer in the form that a step uses.
#pragma once

#include <array>
#include <cstdint>

#include "gradpool/optimizers.h"

namespace gradpool {

// No optimizer keeps more values for each weight.
inline constexpr size_t kMaxSlots = 3;

// One array of an optimizer's state.
struct Slot {
  const char* name = nullptr;  // PyTorch's, or null if the slot is not in use.
  double initial = 0;
};

// An optimizer's values as fields. Those that its kind lacks are 0.
struct Rule {
  Rule() = default;
  // `optimizer` is valid, and has every one of its values.
  explicit Rule(const Optimizer& optimizer);

  // Whether slices change only the rows that they name, rather than count as densified.
  bool TouchesOnlyNamedRows() const;
  // As in `slots`, but momentum can be switched on and off, so its slot has a name even at 0.
  const char* SlotName(size_t slot) const;

  Optimizer::Kind kind = Optimizer::Kind::kSgd;
  Schedule schedule;
  double lr = 0, weight_decay = 0, eps = 0;
  double momentum = 0, dampening = 0;
  double beta1 = 0, beta2 = 0;
  double lr_decay = 0;
  double alpha = 0;
  double lr_power = 0, l1 = 0, l2 = 0, l2_shrinkage = 0;
  bool nesterov = false;
  bool rowwise = false;  // The first slot has one value for each row.

  std::array<Slot, kMaxSlots> slots;
  // The slot that is in use only while there is momentum, or kMaxSlots.
  size_t momentum_slot = kMaxSlots;
};

// A rule at one update of one variable or table: what the kernels need beyond the rule's fields.
struct RuleAtStep {
  // `updates` counts this one. `global_step` sets the schedule's factor.
  static RuleAtStep Of(const Rule& rule, int64_t global_step, int64_t updates);

  const Rule* rule = nullptr;
  int64_t global_step = 0;
  int64_t updates = 0;
  double lr = 0;               // With the schedule, and Adam's correction or Adagrad's decay.
  double eps = 0;              // Adam's is rescaled to save a division.
  double weight_factor = 1;    // AdamW's decay.
  double gradient_factor = 1;  // Clipping.
};

}  // namespace gradpool
