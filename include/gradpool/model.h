// A handle to a model on a server.
#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradpool/call_options.h"
#include "gradpool/loader.h"
#include "gradpool/local_steps.h"
#include "gradpool/results.h"

namespace gradpool {

namespace client {
class Overlay;
}

struct PushOptions {
  double weight = 1;  // Usually the size of the batch.
  Metrics metrics;
  // Each is set for this step and later ones, unless an earlier push of the step carried it.
  HyperparametersByGroup hyperparameters;
  std::optional<std::vector<std::string>>
      names;  // The variables that Step returns; by default all.
  CallOptions call;
  // What a schedule gives for `local_step`. Each is set, unless it has been set for that step or a
  // later one already.
  HyperparametersByGroup scheduled;
  Extras extras;  // As `hyperparameters`, when the step ends.
  // The result that the gradients go with, and that the news is relative to. By default this
  // handle's last.
  std::optional<Bookmark> since;
  // From Model::TakeHand. By default the push names the batches that are in hand when it is made.
  std::shared_ptr<client::Hand> hand;
  // The caller keeps the variables, so a Step that only sums need not return a copy of them.
  bool keeps_variables = false;
  std::vector<uint64_t> deposits;  // From Model::Deposit. Their gradients are this push's too.
};

struct PullOptions {
  std::optional<std::vector<std::string>> names;  // By default all the variables.
  std::optional<int64_t> min_step;                // Waits until the model has reached it.
  CallOptions call;
  std::optional<Bookmark> since;  // What the news is relative to. By default the last result.
  bool is_rounded = false;        // As the client's compression rounds what a Step returns.
  // Cursors by table, as for Model::Changes. The snapshot then has their changes up to its step.
  std::map<std::string, std::string> changes;
};

struct EditOptions {
  // For some of the variables, bools of the same shape: only the true elements are replaced.
  NamedTensors masks;
  Extras extras;
  // Edits only while the model has this incarnation and step, and those variables this revision.
  std::optional<Bookmark> only_at;
  CallOptions call;
};

struct TaskOptions {
  // While another worker has the task, waits to take over should that one fail, for `max_idle` at
  // most. No step waits for this worker meanwhile.
  bool wait = true;
  // The weights that the work is on, by default this handle's last. If a rollback has undone them,
  // the task is neither won nor finished.
  std::optional<Bookmark> since;
  CallOptions call;
};

struct LookupOptions {
  // If false, nothing is created or counted. An id with no row then reads as its initial values,
  // as in training, or as zeros for a client with the read-only token.
  bool create = true;
  CallOptions call;
  // By table, without `create`: a scalar or a row, as which an id with no row reads instead.
  NamedTensors defaults;
};

struct ExportOptions {
  bool with_state = false;  // The optimizer's, and the rows' ages if the table evicts.
  // Exports one of `parts` disjoint shares of the ids, for a table too large to hold twice.
  int64_t part = 0;
  int64_t parts = 1;
  CallOptions call;
};

// Variables and embedding tables, an optimizer and a quorum rule, under one step.
//
// Thread-safe; copies are the same handle. Tensors that are passed in are not copied: leave their
// elements alone until the call has ended. Tensors that are returned are the caller's own.
class Model {
 public:
  const std::string& name() const;
  // Whether opening it created it.
  bool created() const;
  // As it was when this handle was opened, with outlines for variables.
  const ModelSpec& spec() const;
  // If opening it created it from another model.
  const std::optional<WarmStart>& warm_start() const;

  // The variables of exactly one step.
  absl::StatusOr<Snapshot> Pull(const PullOptions& options = {}) const;
  std::future<absl::StatusOr<Snapshot>> PullAsync(const PullOptions& options = {}) const;

  // Offers gradients that were computed at `local_step`: slices for tables, and either kind for
  // variables. They count together or not at all. Being stale is a verdict and not an error.
  // The first push takes a lease, which the client then keeps up. A push names the batches that
  // this handle's loaders have handed out since the last one. At a weight of 0 the gradients and
  // metrics are not sent, and the batches count as trained.
  absl::StatusOr<Verdict> Push(const NamedGradients& gradients, int64_t local_step,
                               const PushOptions& options = {}) const;

  // Pushes, waits for the step that counted the push, and pulls. A stale push waits for nothing.
  // If the wait times out, the push still counts.
  //
  // With a `target_weight` it adds the gradients to a sum that this handle keeps, and returns the
  // same variables with the reason "summed", until the job has enough. The sum is also pushed with
  // a Push, with a weight of 0, when a loader has no more batches, by Leave, and when the client
  // closes.
  absl::StatusOr<StepResult> Step(const NamedGradients& gradients, int64_t local_step,
                                  const PushOptions& options = {}) const;
  std::future<absl::StatusOr<StepResult>> StepAsync(const NamedGradients& gradients,
                                                    int64_t local_step,
                                                    const PushOptions& options = {}) const;

  // For a worker of several processes: leaves some variables' gradients with the server, for
  // another process's push to include. They count with that push or not at all. It replaces this
  // handle's last deposit.
  //
  // Either call fails with Aborted if the server cannot keep them, and with Unimplemented under a
  // `target_weight` or a compression that packs. The push may then be made with all the gradients.
  absl::StatusOr<uint64_t> Deposit(const NamedGradients& gradients,
                                   const CallOptions& options = {}) const;

  // Shares out a dataset among the workers. Loaders of one name on one handle are the same loader.
  absl::StatusOr<Loader> OpenLoader(const Dataset& dataset, const std::string& name = "data") const;
  // For a model with an optimizer and no tables. The variables start as the job's.
  absl::StatusOr<LocalSteps> OpenLocalSteps(const LocalOptions& options = {}) const;
  // Takes the batches that are in hand, for a push that another thread will make.
  std::shared_ptr<client::Hand> TakeHand() const;

  // Replaces the named variables between two steps. The step, the optimizer's state and the pushes
  // that wait all stay. False if `only_at` ruled it out.
  absl::StatusOr<bool> Edit(const NamedTensors& variables, const EditOptions& options = {}) const;

  // Zeros for each variable but the buffers, or for those in `names`. Gradients that are computed
  // into them reach a server on this host with no copy, and may be overwritten once the push has
  // returned. After a push that was given up they are plain memory, and are copied like any other.
  absl::StatusOr<NamedTensors> GradientBuffers(
      const std::optional<std::vector<std::string>>& names = std::nullopt) const;

  // Counts towards the quorum and adds nothing: a push of weight 0.
  absl::StatusOr<Verdict> Skip(int64_t local_step, const CallOptions& options = {}) const;

  // Gives up the lease, so that no step waits for this worker until it pushes again.
  absl::Status Leave(const CallOptions& options = {}) const;

  // A row for each id, all from one step. `ids` has an int64 tensor of any shape for each table.
  absl::StatusOr<LookupResult> Lookup(const NamedTensors& ids,
                                      const LookupOptions& options = {}) const;
  std::future<absl::StatusOr<LookupResult>> LookupAsync(const NamedTensors& ids,
                                                        const LookupOptions& options = {}) const;

  // Creates or overwrites rows.
  absl::Status ImportRows(const std::string& table, const TableRows& rows,
                          const CallOptions& options = {}) const;
  // The rows of one step, in the order of their ids. Training goes on while they are read.
  absl::StatusOr<TableRows> ExportRows(const std::string& table,
                                       const ExportOptions& options = {}) const;

  // What has changed since the result that had this cursor, or with "" the whole table. The cost
  // follows the rows that are returned, and training goes on meanwhile.
  absl::StatusOr<TableChanges> Changes(const std::string& table, const std::string& since = "",
                                       const CallOptions& options = {}) const;

  // Removes the rows and the sightings of these int64 ids, if they have any. Gradients that are
  // under way do not bring them back, but a lookup that may create does. No checkpoint that begins
  // after this call has any trace of them.
  absl::Status DeleteRows(const std::string& table, const Tensor& ids,
                          const CallOptions& options = {}) const;

  // ReconfigureTable("user", [](Table& t) { t.evict_after = 1000; }). Only admit_after,
  // evict_after, expire_after and max_rows can be changed.
  absl::Status ReconfigureTable(const std::string& table, const std::function<void(Table&)>& edit,
                                const CallOptions& options = {}) const;

  // True for the first caller with this key, and for no other until a rollback undoes that.
  absl::StatusOr<bool> Claim(const std::string& key, const CallOptions& options = {}) const;

  // As Claim, but the winner must call FinishTask. If it dies or abandons the task, another wins.
  absl::StatusOr<TaskClaim> BeginTask(const std::string& key,
                                      const TaskOptions& options = {}) const;
  absl::Status FinishTask(const std::string& key, const TaskOptions& options = {}) const;
  absl::Status AbandonTask(const std::string& key, const CallOptions& options = {}) const;

  // Shares out the work named `key`, which has `parts` parts. Reports those in `finished` as done,
  // and asks for another. The unfinished parts of a worker that dies or closes are given out again.
  absl::StatusOr<PartClaim> ClaimPart(const std::string& key, int64_t parts,
                                      const std::vector<int64_t>& finished = {},
                                      const CallOptions& options = {}) const;
  // Reports parts as done, and asks for none.
  absl::Status FinishParts(const std::string& key, int64_t parts,
                           const std::vector<int64_t>& finished,
                           const CallOptions& options = {}) const;

  // Changes the named values from the current step on. `group` is a group, a table, or "" for the
  // model's own values, which hold wherever a group or a table's optimizer does not override them.
  absl::Status SetHyperparameters(const Hyperparameters& values, const std::string& group = "",
                                  const CallOptions& options = {}) const;

  // Reconfigure([](Settings& s) { s.backups = 1; }). Sends only what `edit` changed.
  absl::Status Reconfigure(const std::function<void(Settings&)>& edit,
                           const CallOptions& options = {}) const;

  // For a model with no optimizer. Take waits for the quorum and returns the step's gradient, the
  // same one until Assign publishes the next step. Variables that Assign omits stay as they are.
  absl::StatusOr<StepGradient> Take(const CallOptions& options = {}) const;
  std::future<absl::StatusOr<StepGradient>> TakeAsync(const CallOptions& options = {}) const;
  // Returns the new step. Once this handle has taken, each Assign needs a Take of its own.
  absl::StatusOr<int64_t> Assign(const NamedTensors& variables,
                                 const CallOptions& options = {}) const;

  absl::StatusOr<ModelState> StateDict(const CallOptions& options = {}) const;
  // Needs every variable. Optimizer state that is left out starts afresh; tables and
  // hyperparameters that are left out stay. Every handle's pushes are then stale until it pulls.
  // Going back to an earlier step leaves only the state's ledger and extras, undoes the claims from
  // that step on that the state lacks, and starts all of ClaimPart's work afresh.
  absl::Status LoadStateDict(const ModelState& state, const CallOptions& options = {}) const;

  // As Client::Checkpoint. Returns the step of this model that has been saved.
  absl::StatusOr<int64_t> Checkpoint(const std::string& tag = "",
                                     const CallOptions& options = {}) const;

  absl::StatusOr<ModelInfo> Info(const CallOptions& options = {}) const;

 private:
  friend class Client;
  friend class client::Overlay;
  explicit Model(std::shared_ptr<client::Handle> handle);
  std::shared_ptr<client::Handle> handle_;
};

}  // namespace gradpool
