#pragma once

#include "base/clock.h"
#include "base/executor.h"
#include "base/memory_budget.h"

namespace gradpool {

// All that accumulators and models have of the outside world, so that a test can supply it.
// The three must outlive whatever is given this.
struct Runtime {
  Clock& clock;
  Executor& executor;
  MemoryBudget& budget;
};

}  // namespace gradpool
