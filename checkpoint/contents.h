#pragma once

#include <map>
#include <string>

#include "accumulator/saved.h"
#include "model/saved.h"

namespace gradpool::checkpoint {

// One shard's share of a checkpoint. Accumulators and models' jobs are on shard 0 only.
struct Contents {
  std::map<std::string, SavedModel> models;
  std::map<std::string, SavedAccumulator> accumulators;
};

}  // namespace gradpool::checkpoint
