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

// The part that sets aside what a model with the valid spec `target` can take from the engine's
// share. `done` runs on the strand.
//
// A variable or a table is copied if the target has one of its name and shape, and is cast if both
// are floats. The optimizer's state goes along if the optimizer is of the same kind.
Part StageSetAside(Engine& source, Shard shard, Cargo::SetAside what,
                   std::function<void(absl::StatusOr<WarmStartShare>)> done);

}  // namespace gradpool
