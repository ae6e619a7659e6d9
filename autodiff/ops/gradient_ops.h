// Ops that exist for the sake of gradients. Each has a gradient itself, so any order can be taken.
// Of an input named `like`, only the dtype and shape are read.
#pragma once

#include "gradpool/autodiff/attributes.h"
#include "gradpool/autodiff/value.h"

namespace gradpool::autodiff {

// a + b, where absent is zero and slices plus slices are slices.
Value Accumulate(const Value& a, const Value& b);

// Slices with no rows.
Value EmptySlicesLike(const Value& like);

// Sums x over the axes along which `like` was broadcast.
Value SumLike(const Value& x, const Value& like);

// The reverse of a Sum with these attributes: repeats x along the axes that were reduced.
Value Spread(const Value& x, const Value& like, const Attributes& reduction);

// The gradient of an activation's input, from that of its output and the output y itself.
Value ReluGrad(const Value& dy, const Value& y);
Value TanhGrad(const Value& dy, const Value& y);
Value SigmoidGrad(const Value& dy, const Value& y);

}  // namespace gradpool::autodiff
