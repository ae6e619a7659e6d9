// How two definitions differ.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradpool/spec.h"

namespace gradpool {

// Whether one who asks for `wanted` may join `stored`. If not, InvalidArgument that shows both.
absl::Status CheckJoin(const AccumulatorSpec& stored, const AccumulatorSpec& wanted);

// As above: names, shapes, dtypes, buffers, groups' members and kinds of optimizer must agree. For
// any other difference, returns a warning that shows both values. Reads no tensor's elements.
absl::StatusOr<std::vector<std::string>> CheckJoin(const ModelSpec& stored,
                                                   const ModelSpec& wanted);

// Each difference in words, with both values. The groups and tables are those of `spec`.
std::vector<std::string> CompareHyperparameters(const ModelSpec& spec,
                                                const HyperparametersByGroup& stored,
                                                const HyperparametersByGroup& wanted);

// The names of the fields that differ.
std::vector<std::string> ChangedSettings(const Settings& before, const Settings& after);

// `base` with the named fields taken from `values`, validated.
absl::StatusOr<Settings> MergeSettings(Settings base, const Settings& values,
                                       const std::vector<std::string>& names);

}  // namespace gradpool
