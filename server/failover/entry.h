// What a daemon's journal is made of.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "accumulator/effects.h"
#include "model/engine/engine.h"
#include "model/log/record.h"

namespace gradpool::failover {

struct ModelImage {
  EngineImage engine;
  std::string coordinator;  // Packed. Empty on a shard other than the first.
  int64_t max_workers = 0;
  // Norms that are yet to be confirmed, of steps that the engine has taken already.
  int64_t norms_owed = 0;
};

struct ObjectImage {
  uint64_t identity = 0;
  std::string name;
  CallId creator;
  // Only shard 0 holds accumulators, and for the others such an image only takes the name.
  std::variant<std::monostate, ModelImage, AccumulatorImage> what;
};

// One change to a shard. Shard 0 numbers the entries of all models and accumulators in one
// sequence, which may have gaps. Each shard fills in its own tensors.
struct Entry {
  // Changes nothing. An answer waits for it.
  struct Mark {};
  struct Decided {
    uint64_t model = 0;
    Record record;             // On the other shards, only the orders.
    std::vector<Cargo> cargo;  // For each order.
  };
  struct Affected {
    uint64_t accumulator = 0;
    Effect effect;
  };
  // It replaces whatever has the name.
  struct Created {
    ObjectImage image;
    bool is_from_checkpoint = false;
    uint64_t inheritance = 0;  // The id of the SetAside whose rows it gets, if any.
  };
  struct Deleted {
    uint64_t identity = 0;
    CallId call;
  };
  // A call is to take something back from this checkpoint, however often it is retried.
  struct Sourced {
    CallId call;
    int64_t checkpoint = 0;
  };
  // The sum of all shards' squares, for the model's next step that clips.
  struct Norm {
    uint64_t model = 0;
    double squares = 0;
  };
  // Begins a generation: the entries up to `through` are confirmed, and later ones never were.
  struct Cut {
    uint64_t through = 0;
  };

  uint64_t index = 0;
  bool is_shared = false;  // Every shard's journal has it, and not shard 0's alone.
  std::variant<Mark, Decided, Affected, Created, Deleted, Sourced, Norm, Cut> what;
};

}  // namespace gradpool::failover
