// What calls on accumulators and models return.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "gradpool/spec.h"
#include "gradpool/tensor.h"

namespace gradpool {

// Numbers that ride with a push, such as its loss.
using Metrics = std::map<std::string, double>;

// After this many stale pushes in a row, the client and ModelInfo warn.
inline constexpr int64_t kStaleStreakWarning = 20;

// What became of a push.
struct Verdict {
  bool accepted = false;
  std::string reason;  // "stale", or empty if accepted.
  int64_t step = 0;    // The global step once the push had been dealt with.
};

// What went into a step.
struct StepSummary {
  int64_t count = 0;     // Pushes, skips included.
  double weight = 0;     // The sum of their weights.
  double grad_norm = 0;  // Before clipping.
  Metrics metrics;       // Each a weighted mean over the pushes that had it.
};

// The variables at one step, and the summary of the step that led there.
struct Snapshot : StepSummary {
  int64_t step = 0;
  NamedTensors variables;
};

// A push's verdict, and the variables to go on with.
struct StepResult : Snapshot {
  bool accepted = false;
  std::string reason;
};

struct LookupResult {
  int64_t step = 0;
  NamedTensors rows;  // For each table, the shape of its ids and then its dim.
};

// A step's gradient, reduced and clipped, for a caller that is the optimizer.
struct StepGradient : StepSummary {
  int64_t step = 0;          // The step whose variables it is to be applied to.
  NamedGradients gradients;  // Slices where every push had slices.
};

// Rows of a table, in bulk.
struct TableRows {
  Tensor ids;     // int64[n]
  Tensor values;  // [n, dim]
  // The optimizer's state for these rows, named as in ModelState. It may be empty.
  NamedTensors state;
};

// All that a model has learned.
struct ModelState {
  int64_t step = 0;
  NamedTensors variables;
  // For each variable that has been updated, its state under PyTorch's names ("exp_avg"), its
  // number of updates as the int64 scalar "step", and a 16-bit variable's float32 "master".
  std::map<std::string, NamedTensors> optimizer_state;
  std::map<std::string, TableRows> tables;
  HyperparametersByGroup hyperparameters;
};

// The answer to a request for a part of some shared work.
struct PartClaim {
  std::optional<int64_t> part;  // No value if every part is finished or in a live worker's hands.
  int64_t unfinished = 0;       // Parts not yet reported finished, this one included.
};

struct AccumulatorInfo {
  std::string name;
  bool sparse = false;
  AccumulatorSpec spec;
  int64_t global_step = 0;
  int64_t num_accumulated = 0;
  int64_t num_waiting = 0;  // Takes in the queue.
  int64_t accepted = 0;     // Gradients since its creation.
  int64_t stale = 0;
};

struct WorkerInfo {
  std::string name;
  bool holds_lease = false;
  bool pushed = false;  // For the current step.
  int64_t accepted = 0;
  int64_t stale = 0;
  absl::Duration last_heard;  // How long ago.
  // How long after a step's first gradient its own comes, averaged over its recent pushes.
  absl::Duration lateness;
};

struct ModelInfo {
  std::string name;
  ModelSpec spec;  // With today's settings and hyperparameters, and outlines for variables.
  int64_t step = 0;
  int64_t num_accumulated = 0;
  int64_t num_waiting = 0;  // Calls that wait for a step.
  int64_t accepted = 0;     // Pushes since its creation.
  int64_t stale = 0;
  std::string waiting_for;  // What the current step lacks, in words.
  std::vector<std::string> warnings;
  std::vector<WorkerInfo> workers;  // Those that have pushed and were heard from lately.
  std::map<std::string, int64_t> table_rows;
  double steps_per_second = 0;  // Lately.
  uint64_t memory = 0;          // Bytes of stored state, on all shards.
};

struct CheckpointInfo {
  int64_t number = 0;  // Rises with each checkpoint in a folder.
  std::string tag;
  absl::Duration age;
  std::map<std::string, int64_t> steps;  // Of each model and accumulator in it.
};

struct ShardInfo {
  std::string address;
  std::string problem;        // Why it is down, or empty.
  uint64_t memory_limit = 0;  // In bytes, as are the next four.
  uint64_t memory_stored = 0;
  uint64_t memory_in_flight = 0;
  uint64_t bytes_received = 0;  // Of clients' tensors, since it started.
  uint64_t bytes_sent = 0;
};

struct ServerInfo {
  std::string version;
  uint64_t memory_limit = 0;  // In bytes and for all shards together, as are the next two.
  uint64_t memory_stored = 0;
  uint64_t memory_in_flight = 0;
  std::vector<AccumulatorInfo> accumulators;
  std::vector<ModelInfo> models;
  std::vector<ShardInfo> shards;  // A lone server is one shard.
  bool saves_checkpoints = false;
  std::optional<CheckpointInfo> last_checkpoint;  // Written or restored.
  int64_t failed_checkpoints = 0;                 // Since it started.
  std::vector<std::string> warnings;
};

}  // namespace gradpool
