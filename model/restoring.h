#pragma once

#include <cstdint>

#include "base/memory/memory_budget.h"

namespace gradpool {

// Whether a restore may store so much more. A push is admitted on an estimate, so what a server has
// saved may be a little above its limit, and it must still be able to take that back.
inline bool FitsWhenRestored(uint64_t bytes, const MemoryBudget& budget) {
  const MemoryBudget::Usage usage = budget.usage();
  return static_cast<double>(usage.stored) + static_cast<double>(bytes) <=
         1.125 * static_cast<double>(usage.limit);
}

}  // namespace gradpool
