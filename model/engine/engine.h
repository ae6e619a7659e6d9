// Carries out decisions on one shard's share of a model.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "accumulator/conditional_accumulator.h"
#include "model/decision.h"
#include "model/engine/bundle.h"
#include "model/engine/store.h"
#include "model/saved.h"

namespace gradpool {

// A share of a model as it was at one step, while training goes on.
struct FrozenModel {
  using OnRows = std::function<void(absl::StatusOr<std::optional<TableRows>>)>;

  SavedModel saved;  // Without the tables.
  // Each call asks for a table's next batch. They fail once the model has been frozen again.
  std::map<std::string, std::function<void(OnRows)>> tables;
  std::shared_ptr<const void> hold;  // Counts the memory, and keeps the tables' snapshots going.
};

// The sum of the step in progress, the store, and the strand on which both are worked on. It
// decides nothing: on shard 0 a HostedModel drives it, and on the others shard 0's announcements
// do.
//
// Thread-safe, but work is done in the order of the calls, so one driver must make them in turn.
// They only queue it: the driver then drains the strand.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  using Core = ConditionalAccumulator<BundleKind>;
  using Task = std::function<void(absl::StatusOr<Store*>)>;
  using OnFrozen = std::function<void(absl::StatusOr<FrozenModel>)>;

  // Work whose size only the store knows.
  static constexpr size_t kMuchWork = SIZE_MAX;

  // Charges the budget for one shard's share of a valid spec, whose variables may be outlines.
  static absl::StatusOr<Charge> ChargeFor(const ModelSpec& spec, Shard shard, MemoryBudget& budget);
  // Whether `pieces`, which may be outlines, are that share of its variables.
  static absl::Status CheckPieces(const ModelSpec& spec, Shard shard, const NamedTensors& pieces);

  // Takes over pieces that have passed CheckPieces.
  Engine(const ModelSpec& spec, NamedTensors pieces, Charge footprint, const Sharding& sharding,
         uint64_t incarnation, const Runtime& runtime);
  // Reads the tables' batches, and so may take long.
  static absl::StatusOr<std::shared_ptr<Engine>> Restore(SavedModel& saved,
                                                         const Sharding& sharding,
                                                         uint64_t incarnation,
                                                         const Runtime& runtime);

  // Of the whole model as it was created, with outlines for variables.
  const std::shared_ptr<const ModelSpec>& spec() const { return spec_; }
  // These know only of this shard's share.
  const Parameters& checks() const { return store_->parameters(); }
  Store::Usage usage() const { return store_->usage(); }

  Core& core() { return core_; }
  Strand& strand() { return *strand_; }

  // About the most memory that valid gradients add by creating rows. It looks their ids up only if
  // they would not fit were all new. Call it with no lock held.
  uint64_t GrowthOf(const NamedGradients& gradients) const;
  // Whether that fits beside the step's other pushes. Once accepted they must be applied.
  absl::Status CheckGrowth(uint64_t growth) const;
  // Requires that the core would admit it.
  void Add(Stamp stamp, Core::Offer& offer);
  // Ends the step, or for a model with no optimizer readies its gradient. `count` were added.
  void Flush(int64_t count, Parameters::Update update);
  // `values` have passed CheckAssign.
  void Assign(std::shared_ptr<Charged<NamedTensors>> values);
  // `edit` has passed CheckEdit. It overrides what the step's pushes so far have for a buffer.
  void Edit(std::shared_ptr<Charged<VariableEdit>> edit);
  // Drops the step in progress.
  void Load(std::shared_ptr<Parameters::Loadable> state, int64_t step, uint64_t incarnation);
  // If the task runs out of memory, it runs again with that failure.
  void WithStore(Task task, size_t bytes = 0);
  void Freeze(OnFrozen done);

  // Gives up waiting for the other shards, now and later. If a step is then left half done, all
  // tasks after it fail with `reason`. Call it with no lock held.
  void Abandon(const absl::Status& reason);

 private:
  void EndStep(BundleSum sum, int64_t count, const Parameters::Update& update);
  // So that tables which fill the budget can still take steps of this size, and so evict rows.
  void KeepRoomForSlices(uint64_t bytes);
  // With no value, the norm will never be known.
  void ResumeStep(std::optional<double> squares);
  std::function<void(FrozenModel::OnRows)> BatchesOf(std::shared_ptr<EmbeddingTable> table);

  const std::shared_ptr<const ModelSpec> spec_;
  const std::shared_ptr<const ModelSpec> share_;
  const size_t variable_bytes_;
  const SumSquares sum_squares_;
  MemoryBudget& budget_;
  const std::shared_ptr<Strand> strand_;
  const std::shared_ptr<Store> store_;
  Core core_;
  std::atomic<uint64_t> most_growth_ = 0;  // Of the tables in this step, in bytes.
  std::atomic<uint64_t> slice_bytes_ = 0;  // Of this step's pushes for tables.

  // These belong to the strand.
  const std::shared_ptr<absl::Status> broken_ = std::make_shared<absl::Status>();
  const std::function<void()> break_;  // For a change that ran out of memory. It may outlive this.
  uint64_t room_bytes_ = 0;
  Charge room_;
  uint64_t freezes_ = 0;

  Mutex mu_;  // Innermost.
  absl::Status abandoned_ ABSL_GUARDED_BY(mu_);
  // The rest of a step that waits for the norm, with the strand suspended.
  std::function<void(double norm)> rest_of_step_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool
