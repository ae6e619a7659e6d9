#include "model/optimizers/rule.h"

namespace gradpool {

Rule::Rule(const Optimizer& optimizer)
    : description(FindOptimizer(optimizer.kind)), schedule(optimizer.schedule) {
  const auto value = [&](const char* name) {
    const auto found = optimizer.hyperparameters.find(name);
    return found == optimizer.hyperparameters.end() ? 0.0 : found->second;
  };
#define GP_READ(type, name, ...) name = static_cast<type>(value(#name));
  GP_HYPERPARAMETERS(GP_READ)
#undef GP_READ
  for (size_t i = 0; i < kMaxSlots; ++i) {
    const SlotDescription& slot = description->slots[i];
    if (slot.only_with != nullptr && value(slot.only_with) == 0) continue;
    slots[i] = {slot.name, slot.starting_at != nullptr ? value(slot.starting_at) : 0};
  }
}

const char* Rule::SlotName(size_t slot) const {
  const SlotDescription& described = description->slots.at(slot);
  const bool may_come =
      described.only_with != nullptr && !description->Find(described.only_with)->is_fixed;
  return may_come ? described.name : slots[slot].name;
}

bool Rule::TouchesOnlyNamedRows() const {
  // Plain SGD does nothing to a row whose gradient is zero.
  if (description->kind == Optimizer::Kind::kSgd) return momentum == 0 && weight_decay == 0;
  return description->is_sparse;
}

}  // namespace gradpool
