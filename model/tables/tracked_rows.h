// A table's rows, with all that must hear when one of them changes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "base/memory/memory_budget.h"
#include "model/tables/age_index.h"
#include "model/tables/change_log.h"
#include "model/tables/recent_lookups.h"
#include "model/tables/row_set.h"
#include "model/tables/row_snapshot.h"
#include "model/tables/row_store.h"

namespace gradpool {

// Whom a snapshot is for. Each may have one at a time. A warm start has a random value.
enum class SnapshotFor : uint64_t { kCheckpoint, kStandby };

// Keeps the change log, the order of use, the snapshots, the recent lookups and the set of unsaved
// rows true to a RowStore. Every change to a row is announced here first. Not thread-safe.
class TrackedRows {
 public:
  // The moment of a use. Steps are the table's own, which no load sets back.
  struct Moment {
    uint32_t step = 0;
    uint32_t date = 0;
  };

  // `budget` must outlive this.
  TrackedRows(size_t payload_bytes, size_t alignment, MemoryBudget& budget)
      : store_(payload_bytes, alignment), payload_bytes_(payload_bytes), budget_(budget) {}

  const RowStore& store() const { return store_; }
  ChangeLog& log() { return log_; }
  const ChangeLog& log() const { return log_; }
  // The memory that it has at this many rows, without its snapshots'.
  uint64_t BytesAt(size_t rows) const;

  Moment now() const { return now_; }
  void set_now(Moment now);
  // Which of the two searches for old rows are to be possible. Only the second needs dates.
  void IndexAges(bool by_step, bool by_date);

  // As RecentLookups' methods.
  void Remember(std::vector<int64_t> ids, std::vector<RowNumber> rows) {
    recent_.Remember(std::move(ids), std::move(rows), store_.size() * payload_bytes_);
  }
  std::vector<RowNumber> FindSorted(std::span<const int64_t> ids, Executor& executor) const {
    return recent_.FindAll(ids, store_, executor);
  }

  // ---- Changes. They ignore kNoRow. ----

  // As RowStore::InsertAll. The new rows count as used and written now.
  void InsertAll(std::span<const int64_t> ids, std::span<const size_t> positions,
                 std::span<RowNumber> rows);
  void Use(std::span<const RowNumber> rows);
  // Comes before the rows are written. It returns the marks of the first, and the caller gives
  // each row its own, by MarksOf, when it has the row in the cache anyway.
  RowMarks BeginWrite(std::span<const RowNumber> rows);
  static RowMarks MarksOf(RowMarks first, size_t position);
  // For a row that has just been written, and was last used elsewhere. A `date` of 0 is unknown.
  void Backdate(RowNumber row, uint32_t step, uint32_t place, uint32_t date);
  void Erase(std::span<const int64_t> ids);

  // ---- Eviction. Each needs its index. ----

  void EraseOldestAbove(size_t rows);
  void EraseUnusedAfterStep(uint32_t step);
  // Rows with no date are first given the present one.
  void EraseUnusedAfterDate(uint32_t date);

  // ---- Snapshots ----

  // For kCheckpoint, the unsaved rows go to the snapshot, and none is unsaved afterwards.
  void BeginSnapshot(SnapshotFor whom);
  RowSnapshot& snapshot(SnapshotFor whom) { return snapshots_.at(whom); }
  void EndSnapshot(SnapshotFor whom) { snapshots_.erase(whom); }
  void SettleSnapshots();
  size_t CountUnsaved() const { return unsaved_.Count(); }
  void MarkAllSaved() { unsaved_ = RowSet(); }

 private:
  LastUse ByStep(RowNumber row) const;
  LastUse ByDate(RowNumber row) const { return {store_.date(row), store_.id(row)}; }
  void NoteAge(RowNumber row);
  // Sets aside a place for each of so many uses, and returns the marks of the first.
  RowMarks TakePlaces(size_t count);
  void BeforeUse(RowNumber row);

  RowStore store_;
  const size_t payload_bytes_;
  MemoryBudget& budget_;

  Moment now_;
  uint32_t next_place_ = 0;  // In this step.
  ChangeLog log_;
  RecentLookups recent_;
  std::optional<AgeIndex> by_step_, by_date_;
  bool has_undated_ = false;
  RowSet unsaved_;  // Those used or written since the last snapshot for a checkpoint.
  std::map<SnapshotFor, RowSnapshot> snapshots_;
};

inline RowMarks TrackedRows::MarksOf(RowMarks first, size_t position) {
  // After 2^32 uses with no step between them, ids decide the order.
  first.place = std::min<uint64_t>(first.place + position, UINT32_MAX);
  return first;
}

}  // namespace gradpool
