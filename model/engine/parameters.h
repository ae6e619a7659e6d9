// What a model has learned: its variables and tables, and their optimizers' state.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/memory/memory_budget.h"
#include "base/threads/executor.h"
#include "gradpool/results.h"
#include "gradpool/spec.h"
#include "model/checks.h"
#include "model/engine/bundle.h"
#include "model/engine/changes.h"
#include "model/engine/variable.h"
#include "model/saved.h"
#include "model/tables/embedding_table.h"

namespace gradpool {

// It knows nothing of workers, quorums or time. Use it from one thread at a time, except for the
// checks and what is marked "any thread". A method that fails changes nothing.
//
// A tensor that it has handed out is never written to while the receiver holds it.
class Parameters : public ModelChecks {
 public:
  struct Footprint {
    uint64_t stored;  // Variables, their optimizer state, and a step's sum, and bookkeeping.
    uint64_t push;    // A dense gradient for every variable.
  };

  // How to take one step.
  struct Update {
    int64_t step;  // The global step that ends.
    HyperparametersByGroup hyperparameters;
    std::optional<double> max_norm;
    ChangesWanted changes = ChangesWanted::kNone;
  };

  // A step's finished sum, on its way to Apply or Reduce. No other method may come between.
  struct Ending;
  // A state that has been checked and built, and has its memory.
  class Loadable;
  using Tables = std::map<std::string, std::shared_ptr<EmbeddingTable>>;

  // What a variable or a table costs beyond its elements: its entries in maps and messages, of
  // which so many have a copy of its name.
  static constexpr uint64_t kBookkeepingBytes = 5 << 10;
  static constexpr uint64_t kCopiesOfName = 8;

  // Of a valid spec, whose variables may be outlines. It saturates rather than overflows.
  static Footprint FootprintOf(const ModelSpec& spec);

  // Takes over `values`, which are the initial values of the variables that `spec` outlines. The
  // caller has charged the footprint; tables charge `budget` as they grow.
  Parameters(std::shared_ptr<const ModelSpec> spec, NamedTensors values, Executor& executor,
             MemoryBudget& budget);

  const NamedTensors& variables() const { return values_; }
  std::map<std::string, int64_t> TableSizes() const;
  uint64_t TableBytes() const;

  std::shared_ptr<Ending> BeginEnding(BundleSum sum, const Update& update);
  // The square of the gradient's norm.
  double SquaresOf(const Ending& ending) const;

  // Reduces, clips and applies a step's sum, and evicts rows. Clipping goes by `norm` if this is
  // one share of a larger gradient. The summary has this share's norm, and lacks the count.
  StepSummary Apply(Ending& ending, std::optional<double> norm = std::nullopt);
  // As Apply, and fills in `changes` if the update wants them.
  StepSummary ApplyNoting(Ending& ending, std::optional<double> norm,
                          std::optional<Changes>& changes);

  // For a model with no optimizer. Reduce gives the caller its share of the step's gradient, which
  // is all but that of tables with their own optimizer. Assign then applies the rest, and
  // overwrites the named variables. An Assign with no Reduce before it only overwrites.
  StepGradient Reduce(Ending& ending, std::optional<double> norm = std::nullopt);
  void Assign(NamedTensors values);

  // For an edit that has passed CheckEdit.
  void Edit(VariableEdit edit);

  // Any thread. About the most memory that valid gradients can add by creating rows: if `exact`,
  // for the ids that have none now, and otherwise as if none had.
  uint64_t GrowthOf(const NamedGradients& gradients, bool exact) const;

  // Any thread. The same for a lookup that may create rows.
  uint64_t GrowthOf(const NamedTensors& ids, bool exact) const;

  // Gives the memory for a lookup's rows, table by table in the order of their names.
  using Allocate = absl::FunctionRef<Tensor(DType, Shape)>;
  // ResourceExhausted if new rows do not fit. The result lacks the incarnation, and has `found`
  // only for the tables in which some id had no row.
  absl::StatusOr<LookupResult> Lookup(
      const NamedTensors& ids, LookupRules rules, int64_t step,
      Allocate allocate = Tensor::Uninitialized, absl::FunctionRef<void()> before_changing = [] {});
  // Any thread. Room for rows that have passed CheckImport, as if their ids were all new. Release
  // it just before the Import.
  absl::StatusOr<Charge> ReserveForImport(const std::string& table, const TableRows& rows) const;
  absl::Status Import(const std::string& table, const TableRows& rows, int64_t step);

  // Requires that the table is known.
  EmbeddingTable& TableNamed(const std::string& name) const;
  // As EmbeddingTable's, for every table. `options` are this share's.
  void SetStep(int64_t step);
  void SetDate(int64_t date);
  void Tend(const std::map<std::string, Table>& options);
  void KeepToMaxRows();

  // A copy, and the memory that the caller should count for it. It leaves out the step and the
  // hyperparameters.
  uint64_t StateBytes() const;
  ModelState State() const;

  // Loading is in two parts, so that the caller can change its own state between them.
  absl::StatusOr<std::shared_ptr<Loadable>> Prepare(ModelState state) const;  // Any thread.
  void Load(Loadable& state);

  // Shares the variables and their state with `saved`, counts them in `charge`, and begins a
  // snapshot of each table. The tables can be used for as long as this lives.
  Tables Freeze(SavedModel& saved, Charge& charge, SnapshotFor whom);
  // For new parameters that were made from the saved variables. On failure they are of no use.
  absl::Status Restore(SavedModel& saved);
  // After Restore, for tables whose batches come later. `has_room` is as in LookupRules.
  absl::Status RestoreBatch(const std::string& table, const TableRows& rows, int64_t step,
                            bool has_room);

  // What Assign needs of the Reduce before it, which no checkpoint keeps.
  struct Reduced {
    int64_t step = 0;
    NamedTensors buffers;
    std::map<std::string, IndexedSlices> rows;
  };
  std::optional<Reduced> reduced() const;
  void RestoreReduced(Reduced reduced);

 private:
  // A step that Reduce has begun and Assign is to end.
  struct Pending {
    int64_t step;
    NamedTensors buffers;
    std::vector<GradientSum> gradients;  // Of tables with their own optimizer, reduced and clipped.
    Charge charge;
  };
  // A gradient on its way to a variable or table.
  struct Target;

  // Copies those of a call's tensors that others can see, or that would keep much else alive.
  static void Detach(NamedTensors& values, uint64_t other_bytes = 0);

  void UseHyperparameters(const HyperparametersByGroup& values);
  std::map<std::string, NamedTensors> OptimizerState() const;
  uint64_t DenseBytes() const;
  double DivisorOf(const StepSummary& summary) const;
  std::vector<Target> TargetsFor(std::vector<GradientSum>& gradients, double divisor) const;
  // Returns the gradients' norm.
  double Train(std::vector<Target>& targets, int64_t step, double clip_factor);
  // The values that a step gives its buffers, but for any that overflowed.
  NamedTensors NewBuffers(std::vector<GradientSum>& gradients) const;
  void Overwrite(NamedTensors values);
  void ChargeForLateMomentum();

  std::unique_ptr<EmbeddingTable> NewTable(const Layout::Entry& entry, const Table& options) const;
  // These two may run on any thread, and are for the table of this number.
  bool GradientsCreateRows(size_t number) const;
  uint64_t GrowthOf(size_t number, const Tensor& ids, bool exact) const;

  Executor& executor_;
  MemoryBudget& budget_;

  NamedTensors values_;
  std::vector<Variable> variables_;                      // They point into `values_`.
  std::vector<std::shared_ptr<EmbeddingTable>> tables_;  // Shared with a checkpoint.
  // Other threads hold it to read `tables_` and their options.
  mutable Mutex replacing_tables_;
  int64_t date_ = 0;
  Charge late_momentum_;  // Buffers that the footprint did not foresee.

  HyperparametersByGroup hyperparameters_;
  std::map<std::string, Rule> rules_;  // By owner, for `hyperparameters_`.
  std::vector<const Rule*> rule_of_;   // By number in the layout. Null for buffers too.
  std::optional<Pending> pending_;
};

}  // namespace gradpool
