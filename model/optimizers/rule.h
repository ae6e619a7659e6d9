// An optimizer in the form that a step uses.
#pragma once

#include <array>
#include <cstdint>

#include "gradpool/optimizers.h"
#include "spec/optimizer_kinds.h"

namespace gradpool {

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
  // As in `slots`, but a slot that can be switched on later, as momentum's can, has its name too.
  const char* SlotName(size_t slot) const;

  const OptimizerDescription* description = nullptr;
  Schedule schedule;
#define GP_DECLARE(type, name, ...) type name = {};
  GP_HYPERPARAMETERS(GP_DECLARE)
#undef GP_DECLARE
  std::array<Slot, kMaxSlots> slots;  // With `rowwise`, the first has one value for each row.
};

// The state that is one number for a whole variable or table.
struct Tally {
  int64_t updates = 0;
  double mu_product = 1;  // Only NAdam changes it.

  bool operator==(const Tally&) const = default;
};

// A rule at one update of one variable or table: what the kernels need beyond the rule's fields.
struct RuleAtStep {
  const Rule* rule = nullptr;
  int64_t global_step = 0;
  Tally tally;                 // With this update.
  double lr = 0;               // With the schedule, and Adam's correction or Adagrad's decay.
  double eps = 0;              // Adam's is rescaled to save a division.
  double weight_decay = 0;     // What is added to the gradient, for each unit of weight.
  double weight_factor = 1;    // Decay that is decoupled from the gradient, as AdamW's is.
  double gradient_factor = 1;  // Clipping.
  double gradient_lr = 0;      // NAdam's rate for the gradient, where `lr` is for its average.
  bool is_adaptive = true;     // False in RAdam's first updates.
};

}  // namespace gradpool
