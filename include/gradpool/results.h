// What calls on accumulators and models return.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "gradpool/data.h"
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

// A value that the server only keeps, passes on and exports, and whose form may change: what a
// module saves besides tensors of a fixed shape. It is exported in place of a variable of its name.
struct Extra {
  std::optional<Form> form;  // With none it is not exported: it was removed, or is no tensor.
  std::string kind;          // Tells a client what the bytes stand for.
  std::string data;

  bool operator==(const Extra&) const = default;
};
using Extras = std::map<std::string, Extra>;

// Of all of one model's extras. They travel in the headers of calls.
inline constexpr size_t kMaxExtrasBytes = size_t{8} << 20;

// Which result a worker holds. Steps can be compared only within an incarnation.
struct Bookmark {
  uint64_t incarnation = 0;  // 0 if it holds none.
  int64_t step = 0;
  uint64_t revision = 0;

  bool operator==(const Bookmark&) const = default;
};

// What has changed since an earlier result, other than by gradients.
struct News {
  uint64_t revision = 0;
  HyperparametersByGroup hyperparameters;  // All of them if any has changed, and otherwise none.
  HyperparametersByGroup set_at;  // With those: the step for which each was last set, if known.
  // The variables that Edit has changed. Under another incarnation, any may have changed.
  std::vector<std::string> edited;
  Extras extras;                             // Those that have changed.
  std::map<std::string, EpochCount> epochs;  // Always, by the name of a dataset.
};

// What has happened to a table since a cursor. Whoever drops `removed` and stores `values` under
// `ids` has the table as it is at `step`.
struct TableChanges {
  Tensor ids;      // int64[n], sorted: the rows that were created or written.
  Tensor values;   // [n, dim]
  Tensor removed;  // int64, sorted, and none of `ids`. Some may have come and gone in between.
  // There was no cursor, or it is too old or of another history. So `ids` are all that have a row,
  // and the caller is to drop any others.
  bool is_full = false;
  std::string cursor;  // For the next call. It is plain text, and any process may use it.
  int64_t step = 0;
  std::string since;  // The cursor that they follow on, unless they are full.
};

// The variables at one step, and the summary of the step that led there.
struct Snapshot : StepSummary {
  int64_t step = 0;
  NamedTensors variables;
  uint64_t incarnation = 0;  // New with each creation, load and restore.
  News news;
  std::map<std::string, TableChanges> changes;  // Those that PullOptions asked for.

  Bookmark bookmark() const { return {incarnation, step, news.revision}; }
};

// A push's verdict, and the variables to go on with.
struct StepResult : Snapshot {
  bool accepted = false;
  std::string reason;  // As in Verdict, or "summed" for gradients that are yet to be pushed.
};

struct LookupResult {
  int64_t step = 0;
  NamedTensors rows;  // For each table, the shape of its ids and then its dim.
  uint64_t incarnation = 0;
  NamedTensors found;  // For each table, bools in the shape of its ids: which had a row already.
  std::map<std::string, int64_t> admit_after;  // Today's, of the tables where it is above 1.
};

// What a new model has taken from another.
struct WarmStart {
  std::string source;
  int64_t step = 0;                 // The source's.
  std::vector<std::string> copied;  // The variables and tables that have the source's values.
  // Why, by the name of a variable or a table of either model. One whose values were copied is here
  // too if its optimizer's state was not.
  std::map<std::string, std::string> not_copied;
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
  std::map<std::string, DataState> data;  // The ledger, by the name of a dataset.
  std::map<std::string, int64_t> claims;  // The step at which each was won, or its task finished.
  Extras extras;
};

// The answer to a request for a task.
struct TaskClaim {
  bool won = false;
  Bookmark job;  // What a pull would give, which may have changed during a wait.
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
  int64_t outlying = 0;     // Its pushes that counted although their norm was far above the rest's.
  int64_t overflowing = 0;  // Those that were refused because they would overflow.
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
  double steps_per_second = 0;               // Lately.
  uint64_t memory = 0;                       // Bytes of stored state, on all shards.
  std::map<std::string, EpochCount> epochs;  // By the name of a dataset.
  bool diverging = false;                    // Its gradients have grown far beyond what they were.
};

struct CheckpointInfo {
  int64_t number = 0;  // Rises with each checkpoint in a folder.
  std::string tag;
  absl::Duration age;
  std::map<std::string, int64_t> steps;  // Of each model and accumulator in it.
  std::vector<std::string> diverging;    // The models in it that were diverging.
  uint64_t bytes = 0;                    // On disk, in shard 0's folder.
};

struct StandbyInfo {
  std::string address;
  bool ready = false;  // It has caught up, and can take over.
};

struct ShardInfo {
  std::string address;        // Of its present primary.
  std::string problem;        // Why it is down, or empty.
  uint64_t memory_limit = 0;  // In bytes, as are the next four.
  uint64_t memory_stored = 0;
  uint64_t memory_in_flight = 0;
  uint64_t bytes_received = 0;  // Of clients' tensors, since it started.
  uint64_t bytes_sent = 0;
  std::optional<StandbyInfo> standby;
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
  bool uses_etcd = false;  // So that its shards can have standbys.
};

}  // namespace gradpool
