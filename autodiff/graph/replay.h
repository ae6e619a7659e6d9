// Running a function's nodes again, in any context: eagerly that executes it, and in a trace it
// copies them in line. With a tape around it, it differentiates the function.
#pragma once

#include <string_view>

#include "autodiff/graph/function_body.h"

namespace gradpool::autodiff {

// Throws unless `arguments` could suit the function's parameters.
void CheckArguments(const Function& function, ValueSpan arguments);

// `value`, imported, and converted between a tensor and slices if `layout` asks for it.
Value InLayout(Context& context, const Value& value, Layout layout);

// Requires arguments that suit the body. `library` has its callees. `name` is for messages, and is
// empty for a part of a graph.
Values Replay(Context& context, const FunctionBody& body, const FunctionLibrary& library,
              std::string_view name, ValueSpan arguments);

Values Inline(Context& context, const Function& function, ValueSpan arguments);

// What becomes of a float result that has no upstream gradient.
enum class Unused { kGetsZeros, kIsLeftOut };

// The gradients of the arguments that `request` needs. The forward pass is computed again, or in a
// trace as much of it as the gradients use, so that a call has to keep only its arguments.
Values Differentiate(Context& context, const Function& function, ValueSpan arguments,
                     const GradientRequest& request, Unused unused);

}  // namespace gradpool::autodiff
