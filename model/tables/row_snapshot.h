// The rows of a store as they were at one moment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/memory/memory_budget.h"
#include "model/tables/row_set.h"
#include "model/tables/row_store.h"

namespace gradpool {

// A row, in a store or in a snapshot's copy.
struct RowView {
  static RowView Of(const RowStore& store, RowNumber row) {
    return {store.id(row), store.marks(row), store.date(row), store.payload(row)};
  }

  int64_t id;
  RowMarks marks;
  uint32_t date;
  const std::byte* payload;
};

// Hands out each row once, in no particular order, while the store goes on changing. A row is *due*
// until it has been handed out or copied, and is copied only if it is about to change while it is
// due. So the snapshot must hear of each row before that is used, written or erased.
class RowSnapshot {
 public:
  // Holds until the store next changes.
  struct Batch {
    std::vector<RowView> rows;
    std::vector<std::vector<std::byte>> payloads;  // Some of the rows point into these.
  };

  // `store` and `budget` must outlive this. `unsaved` are the rows that KeepOnlyUnsaved keeps.
  RowSnapshot(const RowStore& store, size_t payload_bytes, RowSet unsaved, MemoryBudget& budget);

  size_t remaining() const { return num_due_ + copies_.size(); }
  Batch Next(size_t most);
  // Call it before the first batch.
  void KeepOnlyUnsaved();

  void CopyIfDue(RowNumber row);
  // The store has erased `row`, and moved its `last` row there.
  void NoteErasure(RowNumber row, RowNumber last);

  // Brings the budget up to date with the copies.
  void SettleCharge();

 private:
  struct Copy {
    RowView row;  // Its payload is the next member.
    std::vector<std::byte> payload;
    bool is_unsaved;
  };

  const RowStore& store_;
  const size_t payload_bytes_;
  MemoryBudget& budget_;

  RowSet due_, unsaved_;
  size_t num_due_;
  RowNumber cursor_ = 0;  // No due row is below it.
  std::vector<Copy> copies_;
  Charge charge_;
};

}  // namespace gradpool
