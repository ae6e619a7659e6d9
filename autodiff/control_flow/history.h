// A loop variable's values at each iteration. A history stands for the tensor that they would make
// if they were stacked, and has that tensor's gradient, but it only holds on to them.
#pragma once

#include "gradpool/autodiff/value.h"

namespace gradpool::autodiff {

Type HistoryOf(const Type& variable);

// Requires at least one value.
Value Remember(ValueSpan values);

// The value at `iteration`, an int64 scalar. `layout` is the variable's.
Value Recall(const Value& history, const Value& iteration, Layout layout);

}  // namespace gradpool::autodiff
