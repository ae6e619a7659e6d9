// An optimizer's state as callers see it: tensors by name.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "gradpool/tensor.h"
#include "model/optimizers/rule.h"

namespace gradpool {

inline constexpr char kMasterName[] = "master";

// Whether weights of this dtype are trained through a float32 copy.
constexpr bool NeedsMaster(DType dtype) { return SizeOf(dtype) == 2; }

// The shape of a slot that goes with weights of shape `weights`.
Shape SlotShape(const Rule& rule, const Shape& weights);

// Checks the state of weights with this dtype and shape, any of which may be left out. With no rule
// there must be none. Accepts outlines.
absl::Status CheckOptimizerState(const Rule* rule, DType dtype, const Shape& shape,
                                 const NamedTensors& state);

// The tally in a checked state. What that lacks is as in `otherwise`.
Tally TallyIn(const NamedTensors& state, Tally otherwise);
void PutTally(const Tally& tally, NamedTensors& state);

// An exclusive float32 copy of 16-bit `weights`. It has the finer values of the state's master
// wherever those round to the weights, so an edit to a weight is not undone by an old master.
Tensor MasterOf(const Tensor& weights, const NamedTensors& state);

}  // namespace gradpool
