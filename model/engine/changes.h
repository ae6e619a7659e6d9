// What one step did to the variables, for workers that hold the step before and need no more.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "gradpool/tensor.h"
#include "tensor/int4.h"

namespace gradpool {

// As the wire's enum Changes. A step keeps the highest that any of its pushes wants.
enum class ChangesWanted { kNone, kExact, kInt4 };

struct Changes {
  // Rounds the step from `before` to `after`, two float32 values of one variable, and notes it in
  // `added`. Returns the value that a worker gets by adding that to `before`, to the last bit.
  Tensor Round(const std::string& name, const Tensor& before, const Tensor& after);

  std::vector<std::string> replaced;  // Their new values are the version's.
  std::map<std::string, std::variant<Tensor, Int4Blocks>> added;
  uint64_t bytes = 0;  // Of `added`.
};

}  // namespace gradpool
