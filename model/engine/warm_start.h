// What a new model can take from another.
#pragma once

#include "gradpool/results.h"
#include "model/engine/engine.h"

namespace gradpool {

struct WarmStartShare {
  WarmStart report;  // The same on every shard, and without the source's name.
  Inheritance staying;
  // This shard's pieces of the variables that the new model places otherwise, and their state.
  ModelState moving;
};

// `source` is one shard's share, and `target` is the whole of a valid spec.
//
// A variable or a table is copied if the target has one of its name and shape, and is cast if both
// are floats. The optimizer's state goes along if the optimizer is of the same kind.
WarmStartShare PlanWarmStart(FrozenModel source, const ModelSpec& target, Shard shard);

}  // namespace gradpool
