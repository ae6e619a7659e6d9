#include "spec/optimizers.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/status.h"
#include "base/text.h"
#include "spec/hyperparameters.h"

namespace gradpool {
namespace {

using Kind = Optimizer::Kind;

Optimizer Defaults(Kind kind) {
  switch (kind) {
    case Kind::kSgd:
      return Sgd{};
    case Kind::kAdam:
      return Adam{};
    case Kind::kAdamW:
      return AdamW{};
    case Kind::kSparseAdam:
      return SparseAdam{};
    case Kind::kAdagrad:
      return Adagrad{};
    case Kind::kRmsProp:
      return RmsProp{};
    case Kind::kFtrl:
      return Ftrl{};
  }
  return {};
}

template <typename Options>
Optimizer AdamLike(Kind kind, const Options& options) {
  Optimizer optimizer = {kind,
                         {{"lr", options.lr},
                          {"beta1", options.beta1},
                          {"beta2", options.beta2},
                          {"eps", options.eps}},
                         options.schedule};
  if constexpr (requires { options.weight_decay; }) {
    optimizer.hyperparameters["weight_decay"] = options.weight_decay;
  }
  return optimizer;
}

double Flag(bool on) { return on ? 1 : 0; }

absl::Status CheckRange(const std::string& name, double value) {
  // Most updates are computed in float32, where anything much larger is infinite.
  constexpr double kLargest = 1e30;
  const auto require = [&](bool holds, const char* allowed) {
    return holds ? absl::OkStatus()
                 : InvalidArgument("%s is %g, and must be %s", name, value, allowed);
  };
  if (name == "nesterov" || name == "centered" || name == "rowwise") {
    return require(value == 0 || value == 1, "false (0) or true (1)");
  }
  if (name == "beta1" || name == "beta2") {
    return require(value >= 0 && value < 1, "at least 0 and below 1");
  }
  if (name == "alpha" || name == "dampening") return require(value >= 0 && value <= 1, "0 to 1");
  if (name == "lr_power") return require(value <= 0 && value >= -kLargest, "finite and at most 0");
  return require(value >= 0 && value <= kLargest, "at least 0, and at most 1e30");
}

absl::Status ValidateSchedule(const Schedule& schedule) {
  using enum Schedule::Decay;
  if (schedule.warmup_steps < 0) {
    return InvalidArgument("the schedule's warmup_steps is %d, and must be at least 0",
                           schedule.warmup_steps);
  }
  if (schedule.decay == kNone) {
    if (schedule.decay_steps == 0 && schedule.factor == 0) return absl::OkStatus();
    return InvalidArgument(
        "the schedule has decay_steps %d and factor %g but no decay; choose step or cosine decay, "
        "or leave both 0",
        schedule.decay_steps, schedule.factor);
  }
  if (schedule.decay != kStep && schedule.decay != kCosine) {
    return InvalidArgument("the schedule's decay is %d, and must be none, step or cosine",
                           static_cast<int>(schedule.decay));
  }
  if (schedule.decay_steps < 1) {
    return InvalidArgument("the schedule's decay_steps is %d, and must be at least 1",
                           schedule.decay_steps);
  }
  const bool stepwise = schedule.decay == kStep;
  if (!(schedule.factor >= 0 && schedule.factor <= 1) || (stepwise && schedule.factor == 0)) {
    return InvalidArgument("the schedule's factor is %g, and must be %s 0 and at most 1",
                           schedule.factor, stepwise ? "above" : "at least");
  }
  return absl::OkStatus();
}

}  // namespace

Sgd::operator Optimizer() const {
  return {Kind::kSgd,
          {{"lr", lr},
           {"momentum", momentum},
           {"dampening", dampening},
           {"weight_decay", weight_decay},
           {"nesterov", Flag(nesterov)}},
          schedule};
}

Adam::operator Optimizer() const { return AdamLike(Kind::kAdam, *this); }
AdamW::operator Optimizer() const { return AdamLike(Kind::kAdamW, *this); }
SparseAdam::operator Optimizer() const { return AdamLike(Kind::kSparseAdam, *this); }

Adagrad::operator Optimizer() const {
  return {Kind::kAdagrad,
          {{"lr", lr},
           {"lr_decay", lr_decay},
           {"weight_decay", weight_decay},
           {"initial_accumulator_value", initial_accumulator_value},
           {"eps", eps},
           {"rowwise", Flag(rowwise)}},
          schedule};
}

RmsProp::operator Optimizer() const {
  return {Kind::kRmsProp,
          {{"lr", lr},
           {"alpha", alpha},
           {"eps", eps},
           {"weight_decay", weight_decay},
           {"momentum", momentum},
           {"centered", Flag(centered)}},
          schedule};
}

Ftrl::operator Optimizer() const {
  return {Kind::kFtrl,
          {{"lr", lr},
           {"lr_power", lr_power},
           {"initial_accumulator_value", initial_accumulator_value},
           {"l1", l1},
           {"l2", l2},
           {"l2_shrinkage", l2_shrinkage}},
          schedule};
}

const char* OptimizerName(Kind kind) {
  switch (kind) {
    case Kind::kSgd:
      return "SGD";
    case Kind::kAdam:
      return "Adam";
    case Kind::kAdamW:
      return "AdamW";
    case Kind::kSparseAdam:
      return "SparseAdam";
    case Kind::kAdagrad:
      return "Adagrad";
    case Kind::kRmsProp:
      return "RMSprop";
    case Kind::kFtrl:
      return "FTRL";
  }
  return "an unknown optimizer";
}

Hyperparameters WithDefaults(const Optimizer& optimizer) {
  Hyperparameters values = optimizer.hyperparameters;
  values.merge(Defaults(optimizer.kind).hyperparameters);
  return values;
}

absl::Status ValidateOptimizer(const Optimizer& optimizer) {
  const Hyperparameters known = Defaults(optimizer.kind).hyperparameters;
  if (known.empty()) {
    return InvalidArgument(
        "the optimizer's kind is %d, and must be SGD, Adam, AdamW, SparseAdam, Adagrad, RMSprop or "
        "FTRL",
        static_cast<int>(optimizer.kind));
  }
  for (const auto& [name, value] : optimizer.hyperparameters) {
    if (!known.contains(name)) {
      std::string names;
      for (const auto& entry : known) names += (names.empty() ? "" : ", ") + entry.first;
      return InvalidArgument("%s has no hyperparameter %s; it has %s",
                             OptimizerName(optimizer.kind), Quote(name), names);
    }
    GP_RETURN_IF_ERROR(CheckRange(name, value));
  }
  if (optimizer.kind == Kind::kSgd) {
    Hyperparameters values = WithDefaults(optimizer);
    if (values["nesterov"] != 0 && (values["momentum"] == 0 || values["dampening"] != 0)) {
      return InvalidArgument(
          "nesterov needs a momentum above 0 and a dampening of 0, but they are %g and %g",
          values["momentum"], values["dampening"]);
    }
  }
  return ValidateSchedule(optimizer.schedule);
}

double ScheduleFactor(const Schedule& schedule, int64_t step) {
  step = std::max<int64_t>(step, 0);
  if (step < schedule.warmup_steps) {
    return static_cast<double>(step + 1) / static_cast<double>(schedule.warmup_steps);
  }
  if (schedule.decay == Schedule::Decay::kNone) return 1;
  step -= schedule.warmup_steps;
  const int64_t periods = step / schedule.decay_steps;
  if (schedule.decay == Schedule::Decay::kStep) return std::pow(schedule.factor, periods);
  if (periods > 0) return schedule.factor;
  const double progress = static_cast<double>(step) / static_cast<double>(schedule.decay_steps);
  return std::lerp(schedule.factor, 1.0, (1 + std::cos(std::numbers::pi * progress)) / 2);
}

}  // namespace gradpool
