// What shard 0 decides about a model, and the other shards repeat.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "accumulator/reply_cache.h"
#include "model/engine/parameters.h"
#include "spec/placement.h"

namespace gradpool {

// Shards that carry out the same decisions in the same order hold shares of the same model.
struct Decision {
  enum class Kind {
    kCreate,  // From the call's values.
    kAdd,     // The call's push counts, times `discount` and without `outdated`.
    kDrop,    // It does not.
    kFlush,   // The step ends with `count` pushes, by `update`.
    kAssign,  // The call's values are assigned.
    kEdit,    // The call's edit is made.
    kLoad,    // The call's state is loaded.
    kServe,   // The call reads, or imports rows, here.
    kSave,    // The next checkpoint has the model as it is here.
    kAdopt,   // The model, which every shard has read from a checkpoint, takes over its name.
    kForget,  // The model is gone.
  };

  Kind kind;
  CallId call;
  double discount = 1;
  int64_t count = 0;
  const Parameters::Update* update = nullptr;
  std::vector<std::string> outdated;  // Buffers.
};

// Hands in one shard's sum of a gradient's squares. `resume` is to get that of all shards.
using SumSquares = std::function<void(double squares, std::function<void(double)> resume)>;

// A model's ties to the other shards. On a lone server it has none.
struct Sharding {
  Shard shard;
  SumSquares sum_squares;
  std::function<void(const Decision&)> announce;  // Runs under the model's mutex.
};

}  // namespace gradpool
