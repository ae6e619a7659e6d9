// Calls, branches and loops. Eagerly they are plain C++, and a tape sees the ops that ran. Traced,
// each is one node whose gradient is again a call, a branch or a loop.
//
// The callbacks may use any value of the code around them. A trace calls each of them once.
#pragma once

#include <functional>
#include <vector>

#include "gradpool/autodiff/context.h"
#include "gradpool/autodiff/function.h"
#include "gradpool/autodiff/value.h"

namespace gradpool::autodiff {

// Differentiating a call uses the function's attached gradient, if it has one.
Values Call(Context& context, const Function& function, ValueSpan arguments);

using Branch = std::function<Values()>;

// `condition` is a bool scalar. Traced branches must agree on the number and dtypes of their
// results. Where one gives slices and another a tensor, the tensor becomes slices.
Values If(const Value& condition, const Branch& then_branch, const Branch& else_branch);

// As If. `index` is an int32 scalar, and runs the last branch if it is out of range.
Values Case(const Value& index, const std::vector<Branch>& branches);

// While `condition` gives true, replaces `variables` by what `body` makes of them. Each keeps its
// dtype and shape, and stays a tensor or slices as it began.
Values While(Context& context, const std::function<Value(ValueSpan)>& condition,
             const std::function<Values(ValueSpan)>& body, ValueSpan variables);

}  // namespace gradpool::autodiff
