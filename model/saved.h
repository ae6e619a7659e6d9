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

// How a table differs from its snapshot for the checkpoint before, whose files can then be kept.
struct TableIncrement {
  uint64_t snapshot = 0;  // A random id of the table as it is in this checkpoint.
  uint64_t rows = 0;      // These two are of the whole table.
  uint64_t whole_bytes = 0;

  uint64_t base = 0;  // The earlier snapshot, or 0 if there is none. The rest is relative to it.
  uint64_t bytes = 0;
  bool is_empty = false;
  bool has_all_sightings = false;  // And not only those that have changed.
  std::vector<int64_t> removed;
  std::vector<int64_t> deleted;  // These are to leave no trace.
  RowBatches batches;            // Of what has changed. Ask for these or for the whole, not both.
};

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
  // For any of the tables. Of a model that is read, they have only the `snapshot`.
  std::map<std::string, TableIncrement> increments;
};

// What has passed its checksums and is still not valid was written wrongly, and is damaged too.
inline absl::Status AsDamage(const absl::Status& status) {
  return absl::IsInvalidArgument(status) ? absl::DataLossError(status.message()) : status;
}

}  // namespace gradpool
