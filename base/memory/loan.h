#pragma once

#include <functional>
#include <memory>

namespace gradpool {

// Permission to read memory that belongs to someone else, for as long as `hold` lives.
struct Grip {
  std::shared_ptr<const void> hold;  // Null if the lender has taken the memory back.
  bool lasting = false;              // If not, copy what is needed and let go at once.
};

// Asked before each use of the memory, by one thread at a time.
using Loan = std::function<Grip()>;

}  // namespace gradpool
