// What the While op and its gradient agree on.
//
// The op's inputs are the loop variables, and its first outputs their final values. If it has the
// attribute "history", a list of variables, then the number of iterations follows, and the history
// of each of those from its first value to its final one.
#pragma once

#include "autodiff/ops/rule.h"

namespace gradpool::autodiff {

// The variables that the body does not simply hand on. What a loop captures is never among them.
Ints ChangingVariables(const Function& body);

Values LoopGradient(const Backward& backward);

}  // namespace gradpool::autodiff
