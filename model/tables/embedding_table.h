// An embedding table and its optimizer's state.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/memory/copy.h"
#include "base/memory/memory_budget.h"
#include "base/threads/executor.h"
#include "gradpool/results.h"
#include "model/engine/trainable.h"
#include "model/optimizers/rule.h"
#include "model/saved.h"
#include "model/tables/row_query.h"
#include "model/tables/sightings.h"
#include "model/tables/tracked_rows.h"

namespace gradpool {

struct LookupRules {
  bool create = true;
  bool has_room = false;     // Memory was set aside for the new rows, so they are not refused.
  bool is_serving = false;   // An id with no row reads as zeros, and not as its initial values.
  bool past_caches = false;  // How the rows are written, as for CopyBytes.
};

// A row's weights and state lie side by side. With an optimizer, 16-bit weights exist only as their
// float32 master, and are rounded as they are read.
//
// Use it from one thread at a time, but for Update. A method that fails changes nothing.
class EmbeddingTable final : public Trainable {
 public:
  // A lookup that has read the rows that exist, and knows which it will create. It holds only until
  // the table next changes.
  class Plan {
   public:
    // Of the ids that have no row.
    const std::vector<size_t>& absent_positions() const { return absent; }

   private:
    friend class EmbeddingTable;
    struct Waiting {
      int64_t id;
      int64_t sightings;  // With those of this lookup.
    };

    std::vector<int64_t> ids;  // A copy, since a client may share the memory that they came in.
    LookupRules rules;
    std::vector<RowNumber> rows;
    std::vector<size_t> absent;
    std::vector<size_t> admitted;  // Those of them that are to get one.
    std::vector<Waiting> waiting;  // The others, each once.
    Charge growth;
  };

  // What a standby needs besides the rows.
  struct Unsaved {
    uint64_t edition = 0;
    std::array<std::vector<int64_t>, 2> barred;
  };

  // `rule` decides what state a row has, and is null if the caller is the optimizer. It and
  // `budget` must outlive this. A `deterministic` table exceeds max_rows until the step ends, so
  // that the order of lookups does not change what they read.
  EmbeddingTable(const std::string& name, const Table& options, const Rule* rule,
                 bool deterministic, MemoryBudget& budget);

  size_t size() const { return store().size(); }
  uint64_t byte_size() const { return charge_.bytes(); }
  const Table& options() const { return options_; }

  // About the most memory that so many new rows can add to such a table.
  static uint64_t BytesOfRows(const Table& options, const Rule* rule, uint64_t rows);

  // How many different ones of these have no row. Any thread.
  size_t CountAbsent(std::span<const int64_t> ids) const {
    return store().CountAbsent({ids.begin(), ids.end()});
  }

  // ---- Training: embedding_table.cc ----

  // These three, in this order, fill `out` with a row for each id, and never read it. The first may
  // run beside that of other tables.
  Plan PlanLookup(std::span<const int64_t> ids, LookupRules rules, Tensor& out,
                  Executor& executor) const;
  absl::Status ReserveFor(Plan& plan) const;
  void Lookup(Plan plan, int64_t step, Tensor& out, Executor& executor);

  // With admit_after 1, rows are created even beyond the budget: the pushes have been accepted.
  void BeginUpdate(const RuleAtStep& rule, const Tensor* indices, Executor& executor) override;
  void Update(size_t begin, size_t count, const std::byte* gradient) override;
  void EndUpdate() override { updating_ = {}; }
  const Tally& tally() const override { return tally_; }

  // Evicts rows, and goes on to the next step.
  void EndStep(int64_t step);
  // The model's step and the Unix time, for the uses that follow.
  void SetStep(int64_t step);
  void SetDate(int64_t date);
  // A load has set the model's step. The rows stay as many steps old as they were.
  void JumpTo(int64_t step);

  // Only the options of admission and eviction may differ. One of the next two must follow.
  void set_options(const Table& options);
  void IndexForOptions();
  // As IndexForOptions, and drops the rows that are too many or have expired.
  void Tend();
  // For after rows were restored from a table with another limit.
  void KeepToMaxRows();
  // Gradients that are under way do not bring these rows back, and the next checkpoint has no trace
  // of them.
  void Delete(std::span<const int64_t> ids);

  // ---- Rows in bulk: importing.cc and exporting.cc. Those that come in have passed CheckRows.
  // ----

  // State that `rows` leaves out starts afresh, and the last of a repeated id wins.
  absl::Status Import(const TableRows& rows, int64_t step);
  // The size of the page's tensors, and the page.
  uint64_t BytesOf(const RowQuery& query) const;
  RowPage Export(const RowQuery& query) const;

  // As Export and Import, with what admission and eviction remember. Restore needs a new table.
  TableRows Save() const;
  uint64_t SaveBytes() const;
  absl::Status Restore(const TableRows& rows, int64_t step);

  // The batches, of a few MiB each, are together the table as it was at BeginSnapshot, whatever it
  // does between the calls. There is at least one, and their state is named as Save names it.
  // A new snapshot replaces the last, and one that has ended has no batches. For kCheckpoint, the
  // batches are those of the increment if the first is asked for with `only_increment`.
  TableIncrement BeginSnapshot(SnapshotFor whom = SnapshotFor::kCheckpoint);
  std::optional<TableRows> NextOfSnapshot(SnapshotFor whom = SnapshotFor::kCheckpoint,
                                          bool only_increment = false);
  void EndSnapshot(SnapshotFor whom = SnapshotFor::kCheckpoint);

  // For a new table. The batches may come in any order and from several tables. They need not have
  // passed CheckRows, and may hold NaN and infinity. `has_room` is as in LookupRules.
  absl::Status RestoreBatch(const TableRows& rows, int64_t step, bool has_room = false);
  // The table is now as the snapshot of this id had it, so the next increment can build on that.
  void MarkSaved(uint64_t snapshot);

  Unsaved unsaved() const;
  void RestoreUnsaved(const Unsaved& unsaved);  // Before the first batch.

 private:
  // A run of values in a row's payload.
  struct Field {
    size_t offset = 0;
    size_t count = 0;  // 0 for a slot that is not in use.
  };

  // Where a row's values lie. The weights come first.
  struct Format {
    Format(const Table& options, const Rule* rule);
    DType dtype;
    std::array<Field, kMaxSlots> slots;
    size_t bytes;
  };

  // Which entries of a state to read.
  struct Columns {
    bool optimizer = false;
    bool idle = false;
    bool last_used = false;
    bool last_used_at = false;
  };

  // What a snapshot has besides its rows.
  struct Frozen {
    int64_t step;
    uint32_t own_step;
    Tally tally;
    Columns columns;
    std::optional<Tensor> sightings;  // Those not yet handed out, if the table counts any.
    std::optional<Tensor> unsaved_sightings;
    Charge charge;  // For both.
    bool started = false;
  };

  // The table at its last snapshot for a checkpoint.
  struct Baseline {
    uint64_t snapshot = 0;  // 0 if what has changed since is not known.
    uint64_t edition = 0;
    Tally tally;
    std::vector<int64_t> deleted;  // Since then.
  };

  const RowStore& store() const { return rows_.store(); }
  bool evicts() const { return options_.evict_after || options_.max_rows || options_.expire_after; }

  // Counts the memory of more rows and counters, until the table's own charge covers it.
  absl::StatusOr<Charge> Reserve(size_t rows, size_t counters) const;
  void SettleCharge();
  size_t RowsInTask() const;
  void CountSightings(Plan& plan) const;
  // As RowStore::InsertAll, and gives the new rows their initial values.
  void Admit(std::span<const int64_t> ids, std::span<const size_t> positions,
             std::span<RowNumber> rows, Executor& executor);
  void ResetSlots(RowNumber row) const;
  void ReadWeights(const std::byte* payload, std::byte* out,
                   const Copier& copier = Copier(false)) const;
  // These two write the rows of `out` whose ids have a row when the lookup begins, and the others.
  void ReadPresent(Plan& plan, Tensor& out, Executor& executor) const;
  void ReadAbsent(const Plan& plan, Tensor& out, Executor& executor) const;
  void EvictAboveMaxRows();
  bool IsBarred(int64_t id) const { return barred_[0].contains(id) || barred_[1].contains(id); }

  // `is_restored` rows keep their `last_used`.
  absl::Status Write(const TableRows& rows, bool is_restored, bool has_room);
  void Backdate(const TableRows& rows, std::span<const RowNumber> numbers, bool is_restored);

  Columns ColumnsOfExport(bool with_state) const;
  uint64_t BytesPerRow(Columns columns) const;
  // Returns where the next page begins.
  uint64_t Select(const RowQuery& query, std::vector<RowNumber>& selected) const;
  TableRows Read(std::span<const RowNumber> numbers, Columns columns) const;
  // `step` and `own_step` are those of the moment that the rows are of.
  TableRows Read(size_t count, absl::FunctionRef<RowView(size_t)> row_at, Columns columns,
                 int64_t step, uint32_t own_step) const;

  const std::string description_;
  const Rule* const first_rule_;
  const bool deterministic_;
  const Format format_;
  const uint64_t numbering_;  // Random. Another table may give the same rows other numbers.
  MemoryBudget& budget_;

  Table options_;
  TrackedRows rows_;
  Sightings sightings_;
  Tally tally_;
  int64_t step_ = 0;  // The model's, as last heard.
  // Ids that were deleted lately, and that no gradient may bring back. The later ones come first.
  std::array<absl::flat_hash_set<int64_t, IdHash>, 2> barred_;
  Charge charge_;

  std::map<SnapshotFor, Frozen> frozen_;
  Baseline baseline_;

  // During an update.
  const RuleAtStep* rule_ = nullptr;
  std::vector<RowNumber> updating_;  // kNoRow where the gradient is dropped.
  RowMarks first_marks_;
};

}  // namespace gradpool
