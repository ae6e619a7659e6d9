// Completing and checking one optimizer, by its description.
#pragma once

#include "absl/status/status.h"
#include "gradpool/optimizers.h"

namespace gradpool {

// `optimizer`'s values, and the defaults of those that it leaves out.
Hyperparameters WithDefaults(const Optimizer& optimizer);

// Checks the kind, the schedule, each value, and that the values make sense together.
absl::Status ValidateOptimizer(const Optimizer& optimizer);

}  // namespace gradpool
