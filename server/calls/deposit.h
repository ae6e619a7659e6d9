#pragma once

#include "base/memory/memory_budget.h"
#include "gradpool/tensor.h"

namespace gradpool::server {

// Gradients that one of a worker's processes has sent for another's push to include.
struct Deposit {
  NamedGradients gradients;
  bool is_rounded = false;
  Charge reservation;
  // From MemoryBudget::TryLend, so that deposits always leave room for the push that they await.
  Charge room;
};

}  // namespace gradpool::server
