// Spreading a kernel over the threads that SetThreads allows.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace gradpool::autodiff {

// Costs are in passes over one element, as an addition makes. This much is worth waking a thread.
inline constexpr int64_t kTaskCost = 32 << 10;

// Calls `body(begin, end)` for ranges that cover [0, count), where each item costs `cost`. They may
// run at once, and may throw only std::bad_alloc.
void ParallelFor(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t, int64_t)> body);

}  // namespace gradpool::autodiff
