// The one description of each optimizer. Validation, comparison, the wire, checkpoints and the
// Python package all come from it. The arithmetic is in model/optimizers/update.cc.
#pragma once

#include <array>
#include <span>
#include <string_view>
#include <vector>

#include "gradpool/optimizers.h"

// Every hyperparameter that any optimizer has, as X(type, name, Range, whether it is fixed at
// creation). Those are fixed that decide what state is kept.
#define GP_HYPERPARAMETERS(X)                              \
  X(double, lr, kAtLeastZero, false)                       \
  X(double, weight_decay, kAtLeastZero, false)             \
  X(double, eps, kAtLeastZero, false)                      \
  X(double, momentum, kAtLeastZero, false)                 \
  X(double, dampening, kZeroToOne, false)                  \
  X(bool, nesterov, kFlag, false)                          \
  X(double, beta1, kZeroToBelowOne, false)                 \
  X(double, beta2, kZeroToBelowOne, false)                 \
  X(double, lr_decay, kAtLeastZero, false)                 \
  X(double, initial_accumulator_value, kAtLeastZero, true) \
  X(bool, rowwise, kFlag, true)                            \
  X(double, alpha, kZeroToOne, false)                      \
  X(bool, centered, kFlag, true)                           \
  X(double, lr_power, kAtMostZero, false)                  \
  X(double, l1, kAtLeastZero, false)                       \
  X(double, l2, kAtLeastZero, false)                       \
  X(double, l2_shrinkage, kAtLeastZero, false)             \
  X(bool, amsgrad, kFlag, true)                            \
  X(bool, maximize, kFlag, false)                          \
  X(bool, decoupled_weight_decay, kFlag, false)            \
  X(double, momentum_decay, kAtLeastZero, false)

namespace gradpool {

// No optimizer keeps more values for each weight.
inline constexpr size_t kMaxSlots = 3;

// The state that is one number for a whole variable or table: how many updates it has had, and
// under NAdam the product of their momenta.
inline constexpr char kUpdatesName[] = "step";
inline constexpr char kMuProductName[] = "mu_product";
inline bool IsTallyName(std::string_view name) {
  return name == kUpdatesName || name == kMuProductName;
}

struct HyperparameterDescription {
  enum class Range { kFlag, kZeroToOne, kZeroToBelowOne, kAtLeastZero, kAtMostZero };

  const char* name;
  Range range;
  bool is_fixed;
  double default_value;
};

// One array of an optimizer's state, with a value for each weight.
struct SlotDescription {
  const char* name = nullptr;         // PyTorch's. Null in a slot that is never used.
  bool has_squares = false;           // Of gradients, so it may overflow and is never negative.
  const char* only_with = nullptr;    // The hyperparameter without which it is not kept.
  const char* starting_at = nullptr;  // The hyperparameter that is its first value, in place of 0.
};

struct OptimizerDescription {
  // Null if it has none of that name.
  const HyperparameterDescription* Find(std::string_view hyperparameter) const;

  Optimizer::Kind kind;
  const char* name;  // As PyTorch spells it. Checkpoints hold it, so it never changes.
  const char* help;  // For Python.
  std::vector<HyperparameterDescription> hyperparameters;  // In the order of its struct.
  std::array<SlotDescription, kMaxSlots> slots;
  // Slices change only the rows that they name. Otherwise they count as dense, with zeros.
  bool is_sparse = false;
};

std::span<const OptimizerDescription> AllOptimizers();
// Null if there is none.
const OptimizerDescription* FindOptimizer(Optimizer::Kind kind);
const OptimizerDescription* FindOptimizer(std::string_view name);

}  // namespace gradpool
