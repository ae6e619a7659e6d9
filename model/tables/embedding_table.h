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

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/memory/memory_budget.h"
#include "base/threads/executor.h"
#include "gradpool/results.h"
#include "model/engine/trainable.h"
#include "model/optimizers/rule.h"
#include "model/tables/row_snapshot.h"
#include "model/tables/row_store.h"
#include "model/tables/sightings.h"

namespace gradpool {

// Whom a snapshot is for. Each may have one at a time.
enum class SnapshotFor { kCheckpoint, kStandby };

// A row's weights and state lie side by side. With an optimizer, 16-bit weights exist only as their
// float32 master, and are rounded as they are read.
//
// Use it from one thread at a time, but for Update. A method that fails changes nothing.
class EmbeddingTable final : public Trainable {
 public:
  // A lookup that has found its rows and has the memory for those that it will create. It holds
  // only until the table next changes.
  class Plan {
    friend class EmbeddingTable;
    struct Unknown {
      int64_t id;
      int64_t sightings;  // With those of this lookup, and at most admit_after.
    };

    std::vector<int64_t> ids;  // A copy, since a client may share the memory that they came in.
    bool create = false;
    std::vector<RowNumber> rows;
    std::vector<Unknown> unknown;  // Each once.
    Charge growth;
  };

  // The ids whose fixed hash leaves `part` when divided by `parts`.
  struct Share {
    bool Has(int64_t id) const;
    uint64_t part = 0;
    uint64_t parts = 1;
  };

  // `rule` decides what state a row has, and is null if the caller is the optimizer. It, `options`
  // and `budget` must outlive this. A `deterministic` table exceeds max_rows until the step ends,
  // so that the order of lookups does not change what they read.
  EmbeddingTable(const std::string& name, const Table& options, const Rule* rule,
                 bool deterministic, MemoryBudget& budget);

  size_t size() const { return rows_.size(); }
  uint64_t byte_size() const { return charge_.bytes(); }

  // About the most memory that an update of so many ids can add to such a table.
  static uint64_t MostGrowth(const Table& options, const Rule* rule, uint64_t ids);

  // How many different ones of these have no row. Any thread.
  size_t CountAbsent(std::span<const int64_t> ids) const {
    return rows_.CountAbsent({ids.begin(), ids.end()});
  }

  absl::StatusOr<Plan> PlanLookup(std::span<const int64_t> ids, bool create,
                                  Executor& executor = InlineExecutor()) const;
  // Fills `out` with a row for each id.
  void Lookup(Plan plan, int64_t step, Tensor& out, Executor& executor);

  // With admit_after 1, rows are created even beyond the budget: the pushes have been accepted.
  void BeginUpdate(const RuleAtStep& rule, const Tensor* indices, Executor& executor) override;
  void Update(size_t begin, size_t count, const std::byte* gradient) override;
  void EndUpdate() override { updating_ = {}; }
  const Tally& tally() const override { return tally_; }

  // Evicts rows.
  void EndStep(int64_t step);
  // The model's step has been set. Every row counts as used in it.
  void JumpTo(int64_t step);

  // The rest are in bulk.cc. Rows that come in have passed CheckRows.

  // State that `rows` leaves out starts afresh, and the last of a repeated id wins.
  absl::Status Import(const TableRows& rows, int64_t step);
  TableRows Export(Share share, bool with_state) const;
  uint64_t ExportBytes(Share share, bool with_state) const;

  // As Export and Import, with what admission and eviction remember. Restore needs a new table.
  TableRows Save() const;
  uint64_t SaveBytes() const;
  absl::Status Restore(const TableRows& rows, int64_t step);

  // The batches, of a few MiB each, are together the table as it was at BeginSnapshot, whatever it
  // does between the calls. There is at least one, and their state is named as Save names it.
  // A new snapshot replaces the last, and one that has ended has no batches.
  void BeginSnapshot(SnapshotFor whom = SnapshotFor::kCheckpoint);
  std::optional<TableRows> NextOfSnapshot(SnapshotFor whom = SnapshotFor::kCheckpoint);
  void EndSnapshot(SnapshotFor whom = SnapshotFor::kCheckpoint) { snapshots_.erase(whom); }

  // For a new table, which is not to be used until FinishRestore. The batches may come in any order
  // and from several tables. They need not have passed CheckRows, and may hold NaN and infinity.
  absl::Status RestoreBatch(const TableRows& rows, int64_t step);
  void FinishRestore();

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

  struct Frozen {
    RowSnapshot rows;
    int64_t step;
    Tally tally;
    Tensor sightings;  // Those not yet handed out.
    Charge charge;     // For them.
    int64_t next_place = 0;
    bool started = false;
  };

  // Counts the memory of more rows and counters, until the table's own charge covers it.
  absl::StatusOr<Charge> Reserve(size_t rows, size_t counters) const;
  void SettleCharge();
  // A new row, whose payload is not initialised.
  RowNumber Admit(int64_t id);
  RowNumber AdmitWithInitialValues(int64_t id);
  void ResetSlots(RowNumber row);
  void ReadWeights(const std::byte* payload, std::byte* out) const;
  // Every use, write and erasure of an existing row begins with one of these, for a snapshot's
  // sake.
  void Touch(std::span<const RowNumber> rows);
  void EraseOldest();
  void EvictAboveMaxRows();
  // Steps since its last use. Rows remember 32 bits of the step, which is ample for a difference.
  static int64_t IdleSteps(uint32_t last_used, int64_t step) {
    return static_cast<int32_t>(static_cast<uint32_t>(step) - last_used);
  }
  int64_t IdleSteps(RowNumber row) const { return IdleSteps(rows_.last_used(row), step_); }

  absl::Status Write(const TableRows& rows);
  TableRows Read(size_t count, absl::FunctionRef<RowSnapshot::Row(size_t)> row_at,
                 bool with_state) const;
  TableRows Read(std::span<const RowNumber> numbers, bool with_state) const;
  std::vector<RowNumber> SortedRows(Share share) const;
  uint64_t ExportBytesPerRow(bool with_state) const;

  const std::string description_;
  const Table& options_;
  const Rule* const first_rule_;
  const bool deterministic_;
  const Format format_;
  MemoryBudget& budget_;

  RowStore rows_;
  Sightings sightings_;
  Tally tally_;
  int64_t step_ = 0;  // The model's, as last heard.
  Charge charge_;

  std::map<SnapshotFor, Frozen> snapshots_;
  // During a restore, each row's former place in the order of use.
  std::vector<uint32_t> places_;

  // During an update.
  const RuleAtStep* rule_ = nullptr;
  std::vector<RowNumber> updating_;  // kNoRow where the gradient is dropped.
};

}  // namespace gradpool
