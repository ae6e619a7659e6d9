#include "model/optimizers/rule.h"

#include <cmath>

#include "spec/hyperparameters.h"

namespace gradpool {

Rule::Rule(const Optimizer& optimizer) : kind(optimizer.kind), schedule(optimizer.schedule) {
  const auto value = [&](const char* name) {
    const auto found = optimizer.hyperparameters.find(name);
    return found == optimizer.hyperparameters.end() ? 0.0 : found->second;
  };
  lr = value("lr");
  weight_decay = value("weight_decay");
  eps = value("eps");
  momentum = value("momentum");
  dampening = value("dampening");
  beta1 = value("beta1");
  beta2 = value("beta2");
  lr_decay = value("lr_decay");
  alpha = value("alpha");
  lr_power = value("lr_power");
  l1 = value("l1");
  l2 = value("l2");
  l2_shrinkage = value("l2_shrinkage");
  nesterov = value("nesterov") != 0;
  rowwise = value("rowwise") != 0;

  using enum Optimizer::Kind;
  switch (kind) {
    case kSgd:
      momentum_slot = 0;
      break;
    case kAdam:
    case kAdamW:
    case kSparseAdam:
      slots = {{{"exp_avg"}, {"exp_avg_sq"}}};
      break;
    case kAdagrad:
      slots = {{{"sum", value("initial_accumulator_value")}}};
      break;
    case kRmsProp:
      slots = {{{"square_avg"}, {value("centered") != 0 ? "grad_avg" : nullptr}}};
      momentum_slot = 2;
      break;
    case kFtrl:
      slots = {{{"accumulator", value("initial_accumulator_value")}, {"linear"}}};
      break;
  }
  if (momentum != 0) slots.at(momentum_slot).name = SlotName(momentum_slot);
}

const char* Rule::SlotName(size_t slot) const {
  return slot == momentum_slot ? "momentum_buffer" : slots.at(slot).name;
}

bool Rule::TouchesOnlyNamedRows() const {
  using enum Optimizer::Kind;
  // Plain SGD does nothing to a row whose gradient is zero.
  if (kind == kSgd) return momentum == 0 && weight_decay == 0;
  return kind == kAdagrad || kind == kSparseAdam || kind == kFtrl;
}

RuleAtStep RuleAtStep::Of(const Rule& rule, int64_t global_step, int64_t updates) {
  using enum Optimizer::Kind;
  RuleAtStep at = {&rule, global_step, updates, rule.lr, rule.eps};
  at.lr *= ScheduleFactor(rule.schedule, global_step);
  const auto t = static_cast<double>(updates);
  if (rule.kind == kAdamW) at.weight_factor = 1 - at.lr * rule.weight_decay;
  if (rule.kind == kAdam || rule.kind == kAdamW || rule.kind == kSparseAdam) {
    // m / (sqrt(v) / c + eps) is c * m / (sqrt(v) + c * eps). SparseAdam has no c before eps.
    const double correction = std::sqrt(1 - std::pow(rule.beta2, t));
    at.lr *= correction / (1 - std::pow(rule.beta1, t));
    if (rule.kind != kSparseAdam) at.eps *= correction;
  }
  if (rule.kind == kAdagrad) at.lr /= 1 + (t - 1) * rule.lr_decay;
  return at;
}

}  // namespace gradpool
