// Which results of a function are merely its parameters.
#pragma once

#include <vector>

#include "gradpool/autodiff/function.h"

namespace gradpool::autodiff {

inline constexpr int kComputed = -1;

// For each result, the parameter that the function always hands on as that result, or kComputed.
// Handing on changes neither a value nor its gradient. It is followed through Identity, branches,
// loops, and calls that have no attached gradient.
std::vector<int> HandedOn(const Function& function);

}  // namespace gradpool::autodiff
