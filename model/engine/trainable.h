#pragma once

#include <cstddef>
#include <cstdint>

#include "base/threads/executor.h"
#include "gradpool/tensor.h"
#include "model/optimizers/rule.h"

namespace gradpool {

// What a step updates: a variable or a table. The calls are BeginUpdate, then Update for each
// element of the gradient, on any number of threads, then EndUpdate.
class Trainable {
 public:
  // The gradient's elements are those of the rows in `indices`, which are unique, or if that is
  // null those of the whole. The rule and the indices last until EndUpdate.
  virtual void BeginUpdate(const RuleAtStep& rule, const Tensor* indices, Executor& executor) = 0;
  // Applies `count` elements in the wide type from position `begin`. They are whole rows if there
  // are indices or the rule is row-wise.
  virtual void Update(size_t begin, size_t count, const std::byte* gradient) = 0;
  virtual void EndUpdate() = 0;

  virtual const Tally& tally() const = 0;

 protected:
  ~Trainable() = default;
};

}  // namespace gradpool
