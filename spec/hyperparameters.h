// Which hyperparameters each optimizer has, and which of them a model uses where.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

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

// Checks every optimizer and group of a model: kinds, schedules, names, ranges and combinations.
absl::Status ValidateOptimizers(const ModelSpec& spec);

// For each variable in a group and each table, the key in HyperparametersByGroup that governs it.
// For other variables that key is "".
std::map<std::string, std::string> OwnersOf(const ModelSpec& spec);

// The optimizer that runs under the key `owner`, with every one of its values. No value if the
// caller is the optimizer there.
std::optional<Optimizer> OptimizerOf(const ModelSpec& spec, const HyperparametersByGroup& values,
                                     const std::string& owner);

// What a valid schedule multiplies the learning rate by at a global step.
double ScheduleFactor(const Schedule& schedule, int64_t step);

// The optimizer that a group's, a table's or the model's own values train by, as it was declared.
const std::optional<Optimizer>& Declared(const ModelSpec& spec, const std::string& owner);

}  // namespace gradpool
