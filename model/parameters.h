// What a model has learned: its variables and tables, and their optimizers' state.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/executor.h"
#include "base/memory_budget.h"
#include "gradpool/results.h"
#include "gradpool/spec.h"
#include "model/bundle.h"
#include "model/layout.h"
#include "model/optimizers/rule.h"
#include "model/tables/embedding_table.h"
#include "model/variable.h"

namespace gradpool {

// It knows nothing of workers, quorums or time. Use it from one thread at a time, except for the
// methods marked "any thread", which look only at the spec; those accept outlines, and then check
// all but the elements. A method that fails changes nothing.
//
// A tensor that it has handed out is never written to while the receiver holds it.
class Parameters {
 public:
  struct Footprint {
    uint64_t stored;  // Variables, their optimizer state, and what a step's sum holds of them.
    uint64_t push;    // A dense gradient for every variable.
  };

  // How to take one step.
  struct Update {
    int64_t step;  // The global step that ends.
    HyperparametersByGroup hyperparameters;
    std::optional<double> max_norm;
  };

  // A state that has been checked and built, and has its memory.
  class Loadable;

  // Of a valid spec, whose variables may be outlines. It saturates rather than overflows.
  static Footprint FootprintOf(const ModelSpec& spec);

  // Takes over `values`, which are the initial values of the variables that `spec` outlines. The
  // caller has charged the footprint; tables charge `budget` as they grow.
  Parameters(std::shared_ptr<const ModelSpec> spec, NamedTensors values, Executor& executor,
             MemoryBudget& budget);

  const NamedTensors& variables() const { return values_; }
  std::map<std::string, int64_t> TableSizes() const;

  // Reduces, clips and applies a step's sum, and evicts rows. The summary lacks the count.
  StepSummary Apply(BundleSum sum, const Update& update);

  // For a model with no optimizer. Reduce gives the caller its share of the step's gradient, which
  // is all but that of tables with their own optimizer. Assign then applies the rest, and
  // overwrites the named variables. An Assign with no Reduce before it only overwrites.
  StepGradient Reduce(BundleSum sum, const Update& update);
  absl::Status CheckAssign(const NamedTensors& values) const;  // Any thread.
  void Assign(NamedTensors values);

  // Any thread. Returns the bytes of the rows that Lookup would give.
  absl::StatusOr<uint64_t> CheckLookup(const NamedTensors& ids) const;
  // ResourceExhausted if new rows do not fit.
  absl::StatusOr<NamedTensors> Lookup(const NamedTensors& ids, bool create, int64_t step);

  // Any thread. About the most memory that valid gradients can add by creating rows.
  uint64_t MostGrowth(const NamedGradients& gradients) const;

  absl::Status CheckImport(const std::string& table, const TableRows& rows) const;  // Any thread.
  absl::Status Import(const std::string& table, const TableRows& rows, int64_t step);

  // These two count the memory of what they return in `charge`. If that comes empty and there is
  // no room now, they fail as TryReserve does. State leaves the step and the hyperparameters to the
  // caller.
  absl::StatusOr<TableRows> Export(const std::string& table, int64_t part, int64_t parts,
                                   bool with_state, Charge& charge) const;
  absl::StatusOr<ModelState> State(Charge& charge) const;

  // Loading is in two parts, so that the caller can change its own state between them.
  absl::Status CheckState(const ModelState& state) const;                     // Any thread.
  absl::StatusOr<std::shared_ptr<Loadable>> Prepare(ModelState state) const;  // Any thread.
  void Load(Loadable& state);

 private:
  // A step that Reduce has begun and Assign is to end.
  struct Pending {
    int64_t step;
    NamedTensors buffers;
    std::vector<GradientSum> gradients;  // Of tables with their own optimizer, reduced and clipped.
    Charge charge;
  };
  // A gradient on its way to a variable or table.
  struct Job;

  // Copies those of a call's tensors that others can see, or that would keep much else alive.
  static void Detach(NamedTensors& values, uint64_t other_bytes = 0);

  void UseHyperparameters(const HyperparametersByGroup& values);
  absl::Status ChargeForCopy(uint64_t bytes, std::string_view what, Charge& charge) const;
  double DivisorOf(const StepSummary& summary) const;
  std::vector<Job> JobsFor(std::vector<GradientSum>& gradients, double divisor) const;
  // Returns the gradients' norm.
  double Train(std::vector<Job>& jobs, int64_t step, double clip_factor);
  // The values that a step gives its buffers, but for any that overflowed.
  NamedTensors NewBuffers(std::vector<GradientSum>& gradients) const;
  void Overwrite(NamedTensors values);
  void ChargeForLateMomentum();

  // The rule at creation, or null if the caller is the optimizer. Any thread.
  const Rule* FirstRuleOf(const Layout::Entry& entry) const;
  std::unique_ptr<EmbeddingTable> NewTable(const Layout::Entry& entry) const;
  EmbeddingTable& TableNamed(const std::string& name) const;

  const Layout layout_;
  const std::map<std::string, Rule> first_rules_;  // By owner.
  Executor& executor_;
  MemoryBudget& budget_;

  NamedTensors values_;
  std::vector<Variable> variables_;  // They point into `values_`.
  std::vector<std::unique_ptr<EmbeddingTable>> tables_;
  Charge late_momentum_;  // Buffers that the footprint did not foresee.

  HyperparametersByGroup hyperparameters_;
  std::map<std::string, Rule> rules_;  // By owner, for `hyperparameters_`.
  std::vector<const Rule*> rule_of_;   // By number in the layout. Null for buffers too.
  std::optional<Pending> pending_;
};

}  // namespace gradpool
