// Carries out orders on one shard's share of a model.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "accumulator/conditional_accumulator.h"
#include "model/engine/bundle.h"
#include "model/engine/order.h"
#include "model/engine/share.h"
#include "model/saved.h"
#include "spec/placement.h"

namespace gradpool {

// A share of a model as it was at one step, while training goes on.
struct FrozenModel {
  using OnRows = std::function<void(absl::StatusOr<std::optional<TableRows>>)>;

  SavedModel saved;  // Without the tables.
  // Each call asks for a table's next batch. They fail once the model has been frozen again.
  std::map<std::string, std::function<void(OnRows)>> tables;
  std::map<std::string, std::function<void(OnRows)>> increments;  // As TableIncrement::batches.
  std::shared_ptr<const void> hold;  // Counts the memory, and keeps the tables' snapshots going.
};

// All that an engine holds, for a standby's to start from. The tables' rows follow in batches.
struct EngineImage {
  ModelSpec spec;
  int64_t step = 0;
  NamedTensors variables;
  std::map<std::string, NamedTensors> optimizer_state;
  Share::Unsaved unsaved;
  std::optional<CopiedSum> sum;  // Of the step in progress.
};

// What a new model's share takes from another model. model/engine/warm_start.h makes it.
struct Inheritance {
  uint64_t id = 0;
  ModelSpec target;  // The new model's.
  // Pieces that stay on this shard, and their state, in the forms that the new model has them in.
  NamedTensors variables;
  std::map<std::string, NamedTensors> optimizer_state;
  FrozenModel tables;        // Only those to be copied, whose batches are in those forms too.
  uint64_t table_bytes = 0;  // About what they will take.
};

// Which share of a model this is. `sum_squares` hands in the share's sum of a gradient's squares,
// and has `resume` called with that of all shards. A cluster of one needs none.
struct Sharding {
  Shard shard;
  std::function<void(double squares, std::function<void(double)> resume)> sum_squares;
};

// The sum of the step in progress, the share, and the strand on which both are worked on. It stages
// the parts of calls and carries out orders, in the same way on every shard. It decides nothing.
//
// Thread-safe. If a change runs out of memory halfway, or a step can never learn its norm, the
// share is broken, and every later task gets that failure in its place.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  using Task = std::function<void(absl::StatusOr<Share*>)>;
  using OnFrozen = std::function<void(absl::StatusOr<FrozenModel>)>;

  // Work whose size only the share knows.
  static constexpr size_t kMuchWork = SIZE_MAX;

  // Whether the budget has room for one shard's share of a valid spec.
  static absl::Status CheckRoom(const ModelSpec& spec, Shard shard, const MemoryBudget& budget,
                                uint64_t table_bytes = 0);
  // Whether `pieces`, which may be outlines, are that share of its variables.
  static absl::Status CheckPieces(const ModelSpec& spec, Shard shard, const NamedTensors& pieces);

  // Takes over pieces that have passed CheckPieces. It is charged for whether or not there is room.
  Engine(const ModelSpec& spec, NamedTensors pieces, const Sharding& sharding, uint64_t incarnation,
         const Runtime& runtime);
  // Reads the tables' batches, and so may take long.
  static absl::StatusOr<std::shared_ptr<Engine>> Restore(SavedModel& saved,
                                                         const Sharding& sharding,
                                                         uint64_t incarnation,
                                                         const Runtime& runtime);

  // ---- A warm start: warm_start.cc ----

  // Whether `state` fits that share.
  static absl::Status CheckState(const ModelSpec& spec, Shard shard, const ModelState& state);
  // For a new engine whose pieces, with the inherited state, have passed CheckState.
  void Inherit(Inheritance inheritance);
  // The id of its inheritance if that has tables to copy, and otherwise 0. Any thread.
  uint64_t inheritance() const { return inheritance_; }
  // Begins to copy them, if there are any. Later tasks wait for that. Call it with no lock held.
  void CopyInheritedRows();
  // The same on a standby, whose `source` may not yet have come to the order that sets them aside.
  // `take` is called once it has, or at once if that is null.
  void CopyRowsFrom(const std::shared_ptr<Engine>& source,
                    std::function<std::optional<Inheritance>()> take);

  // Of the whole model as it was created, with outlines for variables.
  const std::shared_ptr<const ModelSpec>& spec() const { return spec_; }
  // These know only of this shard's share.
  const Parameters& checks() const { return share_->parameters(); }
  Share::Usage usage() const { return share_->usage(); }
  Strand& strand() { return *strand_; }

  // ---- Staging, with no lock held. What is wrong goes into the part's findings. ----

  // `reservation` is the memory that the tensors take, and lasts for as long as they do.
  static Part StagePush(Bundle bundle, Charge reservation, const ModelChecks& checks,
                        Executor& executor);
  // Sets memory aside for the rows that a push may create. Once it counts, they cannot be refused.
  void ReserveGrowth(Part& push) const;
  // The same for the ids of a lookup that may create rows, which have passed CheckLookup.
  absl::StatusOr<Charge> ReserveGrowth(const NamedTensors& ids) const;
  // For values that have passed CheckAssign.
  static Part StageAssign(NamedTensors values, Charge reservation);
  // For an edit that has passed CheckEdit. It overrides what the step's pushes have for a buffer.
  static Part StageEdit(VariableEdit edit, Charge reservation);
  // It drops the step in progress.
  Part StageLoad(ModelState state) const;
  Part StageFreeze(OnFrozen done, SnapshotFor whom = SnapshotFor::kCheckpoint);

  // ---- Carrying out. These only queue work, and the caller then drains the strand. ----

  // `part` is that of the order's call, and is used up. Orders must be applied one at a time.
  void Apply(const Order& order, Part* part);
  // If the task runs out of memory, it runs again with that failure.
  void WithShare(Task task, size_t bytes = 0);

  // Gives up waiting for the other shards, now and later. If a step is then left half done, all
  // tasks after it fail with `reason`. Call it with no lock held.
  void Abandon(const absl::Status& reason);

  // ---- With a standby: engine_copies.cc. Call these one at a time, with no lock held. ----

  // A push first goes into the *draft*, a sum that no step uses and a failover drops. CloseDraft
  // hands that out for an order to copy, which adds it to the step on the primary and the standby
  // alike. Draft is for kAdd and kDrop.
  void Draft(const Order& order, Part& part);
  void CloseDraft(const Order& order, std::function<void(absl::StatusOr<CopiedSum>)> done);
  void DropDraft();

  // The part that the order needs on a daemon where no call brought one. `on_failure` hears if the
  // share could not be changed as the cargo asks. For a SetAside, see StageSetAside.
  Part StageCargo(const Order& order, Cargo cargo,
                  std::function<void(const absl::Status&)> on_failure) const;

  // The state behind the orders so far. The frozen model has only the tables and the hold.
  void TakeImage(std::function<void(absl::StatusOr<FrozenModel>, EngineImage)> done);
  // Give its share the tables' batches before any order.
  static absl::StatusOr<std::shared_ptr<Engine>> FromImage(EngineImage image,
                                                           const Sharding& sharding,
                                                           uint64_t identity,
                                                           const Runtime& runtime);

 private:
  using Core = ConditionalAccumulator<BundleKind>;

  void Add(const Order& order, Core::Offer& offer, Core& sum);
  void AddCopied(CopiedSum copied);
  void Flush(int64_t count, Parameters::Update update);
  void EndStep(BundleSum sum, int64_t count, const Parameters::Update& update);
  // So that tables which fill the budget can still take steps of this size, and so evict rows.
  void KeepRoomForSlices(uint64_t bytes);
  // With no value, the norm will never be known.
  void ResumeStep(std::optional<double> squares);
  std::function<void(FrozenModel::OnRows)> BatchesOf(std::shared_ptr<EmbeddingTable> table,
                                                     SnapshotFor whom, bool only_increment);
  bool IsFrozen(SnapshotFor whom, uint64_t freeze) const;
  void Tend(const std::map<std::string, Table>& tables);
  void CopyNextBatch(const std::shared_ptr<FrozenModel>& source);
  // About the most memory that a call can add, from `growth_of(bool exact)`.
  template <typename GrowthOf>
  uint64_t EstimateGrowth(GrowthOf growth_of) const;
  // For a lone server that is `spec` itself, which must then outlive the result.
  static std::shared_ptr<const ModelSpec> ShareOf(const ModelSpec& spec, Shard shard);

  const std::shared_ptr<const ModelSpec> spec_;
  const std::shared_ptr<const ModelSpec> share_spec_;
  const Shard shard_;
  const size_t variable_bytes_;
  const decltype(Sharding::sum_squares) sum_squares_;
  MemoryBudget& budget_;
  const std::shared_ptr<Strand> strand_;
  const std::shared_ptr<Share> share_;
  Core core_;
  // On a strand of its own, since the other may be waiting for a norm that waits for the draft.
  Core draft_;
  std::atomic<uint64_t> most_growth_ = 0;   // Of the tables in this step, in bytes.
  std::atomic<uint64_t> slice_bytes_ = 0;   // Of this step's pushes for tables.
  int64_t date_ = 0;                        // Of the latest order.
  std::shared_ptr<FrozenModel> inherited_;  // Until the copy begins.
  std::atomic<uint64_t> inheritance_ = 0;

  // These belong to the strand.
  const std::shared_ptr<absl::Status> broken_ = std::make_shared<absl::Status>();
  const std::function<void()> break_;  // For a change that ran out of memory. It may outlive this.
  uint64_t room_bytes_ = 0;
  Charge room_;
  std::map<std::string, Table> tables_;        // Of the whole model, with today's options.
  std::map<std::string, Table> share_tables_;  // The same of the share.
  uint64_t last_freeze_ = 0;
  std::map<SnapshotFor, uint64_t> freezes_;  // The number of each one that is going on.

  Mutex mu_;  // Innermost.
  absl::Status abandoned_ ABSL_GUARDED_BY(mu_);
  // The rest of a step that waits for the norm, with the strand suspended.
  std::function<void(double norm)> rest_of_step_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool
