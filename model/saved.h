// A model on its way to or from a checkpoint.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradpool/results.h"
#include "model/health/norm_watch.h"
#include "model/workers/claims.h"

namespace gradpool {

// A table's rows with all their state, a few MiB at a time, so that no table is ever held twice.
// No value ends them. Ask from one thread at a time; it may block.
using RowBatches = std::function<absl::StatusOr<std::optional<TableRows>>()>;

// What shard 0 alone knows of a model.
struct SavedJob {
  bool has_stepped = false;  // So start_quorum no longer applies.
  int64_t accepted = 0;
  int64_t stale = 0;
  std::vector<std::string> lease_holders;
  Claims claims;
  std::map<std::string, DataState> data;  // These two are valid.
  Extras extras;
  HyperparametersByGroup starting_hyperparameters;  // Empty if they are not known.
  HyperparametersByGroup set_at;                    // As in News.
  uint64_t origin = 0;
  NormLevel norms;
};

// One shard's share of a model, at one step.
struct SavedModel {
  // Of the whole model, with outlines for variables. Only on shard 0 are the settings and
  // hyperparameters today's.
  ModelSpec spec;
  int64_t step = 0;
  // This shard's pieces, as Placement cuts them.
  NamedTensors variables;
  std::map<std::string, NamedTensors> optimizer_state;
  std::map<std::string, RowBatches> tables;
  SavedJob job;
};

// What has passed its checksums and is still not valid was written wrongly, and is damaged too.
inline absl::Status AsDamage(const absl::Status& status) {
  return absl::IsInvalidArgument(status) ? absl::DataLossError(status.message()) : status;
}

}  // namespace gradpool
