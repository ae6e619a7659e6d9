#pragma once

#include <cstdint>
#include <functional>

#include "base/memory/memory_budget.h"
#include "base/threads/clock.h"
#include "base/threads/executor.h"

namespace gradpool {

// All that accumulators and models have of the outside world, so that a test can supply it.
// The first three must outlive whatever is given this.
struct Runtime {
  Clock& clock;
  Executor& executor;
  MemoryBudget& budget;
  // Hears the identity of a model that ran out of memory halfway through a change. May be empty.
  std::function<void(uint64_t model)> on_broken;
};

}  // namespace gradpool
