#include "spec/optimizers.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text/text.h"
#include "spec/hyperparameters.h"
#include "spec/optimizer_kinds.h"

namespace gradpool {
namespace {

absl::Status CheckRange(const HyperparameterDescription& hyperparameter, double value) {
  using enum HyperparameterDescription::Range;
  // Most updates are computed in float32, where anything much larger is infinite.
  constexpr double kLargest = 1e30;
  const auto require = [&](bool holds, const char* allowed) {
    return holds ? absl::OkStatus()
                 : InvalidArgument("%s is %g, and must be %s", hyperparameter.name, value, allowed);
  };
  switch (hyperparameter.range) {
    case kFlag:
      return require(value == 0 || value == 1, "false (0) or true (1)");
    case kZeroToOne:
      return require(value >= 0 && value <= 1, "0 to 1");
    case kZeroToBelowOne:
      return require(value >= 0 && value < 1, "at least 0 and below 1");
    case kAtMostZero:
      return require(value <= 0 && value >= -kLargest, "finite and at most 0");
    case kAtLeastZero:
      break;
  }
  return require(value >= 0 && value <= kLargest, "at least 0, and at most 1e30");
}

template <typename Descriptions>
std::string NamesOf(const Descriptions& all) {
  return absl::StrJoin(all, ", ", [](std::string* out, const auto& one) { *out += one.name; });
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

const char* OptimizerName(Optimizer::Kind kind) {
  const OptimizerDescription* described = FindOptimizer(kind);
  return described != nullptr ? described->name : "an unknown optimizer";
}

Hyperparameters WithDefaults(const Optimizer& optimizer) {
  Hyperparameters values = optimizer.hyperparameters;
  if (const OptimizerDescription* described = FindOptimizer(optimizer.kind)) {
    for (const auto& one : described->hyperparameters)
      values.try_emplace(one.name, one.default_value);
  }
  return values;
}

absl::Status ValidateOptimizer(const Optimizer& optimizer) {
  const OptimizerDescription* described = FindOptimizer(optimizer.kind);
  if (described == nullptr) {
    return InvalidArgument("the optimizer's kind is %d, and must be one of %s",
                           static_cast<int>(optimizer.kind), NamesOf(AllOptimizers()));
  }
  for (const auto& [name, value] : optimizer.hyperparameters) {
    const HyperparameterDescription* hyperparameter = described->Find(name);
    if (hyperparameter == nullptr) {
      return InvalidArgument("%s has no hyperparameter %s; it has %s", described->name, Quote(name),
                             NamesOf(described->hyperparameters));
    }
    GP_RETURN_IF_ERROR(CheckRange(*hyperparameter, value));
  }
  if (optimizer.kind == Optimizer::Kind::kSgd) {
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
