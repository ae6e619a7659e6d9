// What the ops' infer functions share. Each throws if the inputs break its rule; the context adds
// the op's name and the inputs' types to the message.
#pragma once

#include <cstddef>

#include "autodiff/fail.h"
#include "autodiff/op.h"
#include "autodiff/types.h"

namespace gradpool::autodiff {

enum class Accept {
  kFloats,   // float32 or float64
  kIndices,  // int32 or int64
  kNumbers,  // Any of those four
  kAnything,
};

void ExpectInputs(const OpCall& call, size_t count);
void ExpectAtLeast(const OpCall& call, size_t count);
void ExpectInputsBetween(const OpCall& call, size_t least, size_t most);

// The one dtype that all of `values` have.
DType CommonDType(ValueSpan values, Accept accept);

// Checks the number of inputs, and gives their one dtype.
DType ExpectInputs(const OpCall& call, size_t count, Accept accept);

// The dimensions of input `index`, which must be of that rank if its rank is known.
Shape DimsOfRank(const OpCall& call, size_t index, size_t rank);

// Counts a negative axis from the end.
size_t ResolveAxis(int64_t axis, size_t rank);

// What is known of two things that must be equal. `what` is their name, in the plural.
int64_t Unify(int64_t a, int64_t b, const char* what);
PartialShape Unify(const PartialShape& a, const PartialShape& b, const char* what);

PartialShape Broadcast(const PartialShape& a, const PartialShape& b);

// For ops that work along the last axis. The first two refuse a scalar.
int64_t LastDim(const PartialShape& shape);
PartialShape WithoutLastDim(const PartialShape& shape);
PartialShape WithLastDim(const PartialShape& shape, int64_t dim);  // One more axis.

// For an op of two floats of one shape, whose one output is as they are.
Types InferSameShapes(const OpCall& call);

// For an op whose one output is as its one input.
template <Accept kAccept>
Types InferAsInput(const OpCall& call) {
  return {{ExpectInputs(call, 1, kAccept), call.inputs[0].shape()}};
}

}  // namespace gradpool::autodiff
