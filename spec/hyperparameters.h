// Which hyperparameters each optimizer has, and which of them a model uses where.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "gradpool/spec.h"

namespace gradpool {

// "Adam", as PyTorch spells it.
const char* OptimizerName(Optimizer::Kind kind);

// The values in a model's optimizer, in its groups and in its tables' own optimizers. Those of an
// optimizer are complete, and those of a group are its overrides.
HyperparametersByGroup HyperparametersOf(const ModelSpec& spec);

// `current`, which HyperparametersOf or this function gave, with `changes` made. InvalidArgument
// for an unknown group or name, a value out of range, a combination that makes no sense, or a
// change to a value that is fixed at creation.
absl::StatusOr<HyperparametersByGroup> ChangeHyperparameters(const ModelSpec& spec,
                                                             HyperparametersByGroup current,
                                                             const HyperparametersByGroup& changes);

// The inverse of HyperparametersOf.
void PutHyperparameters(const HyperparametersByGroup& values, ModelSpec& spec);

}  // namespace gradpool
