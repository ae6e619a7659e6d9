// The rows of a store as they were at one moment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/memory/memory_budget.h"
#include "model/tables/id_hash.h"
#include "model/tables/row_store.h"

namespace gradpool {

// Hands out each row once, those of an ordered store from the oldest on, while the store goes on
// changing. It starts with one bit for each row, and copies a row only if that is about to change
// before its turn. So while it exists, it must hear of each row before that is touched, written or
// erased.
//
// A row is *due* until it has been handed out or copied. In an ordered store the due rows lie
// together in the order of use, from `cursor_` on. What is yet to be handed out is, in order:
// `first_`, and then each due row with its `followers_`.
class RowSnapshot {
 public:
  struct Row {
    int64_t id;
    uint32_t last_used;  // 0 unless the store is ordered.
    const std::byte* payload;
  };

  struct Copy {
    int64_t id;
    uint32_t last_used;
    std::vector<std::byte> payload;
  };

  // Holds until the store next changes.
  struct Batch {
    std::vector<Row> rows;
    std::list<Copy> copies;  // Some of the rows point into these.
  };

  // `store` and `budget` must outlive this.
  RowSnapshot(RowStore& store, size_t payload_bytes, MemoryBudget& budget);

  size_t remaining() const { return remaining_; }
  Batch Next(size_t most);

  // An ordered store must then take the row out of its place, before the next is copied.
  void CopyIfDue(RowNumber row);
  // The store's last row has moved into the place of one that was erased.
  void NoteMove(RowNumber last, RowNumber row);
  // After this, any row's last use may be set.
  void KeepLastUses();

  // Brings the budget up to date with the copies.
  void SettleCharge();

 private:
  bool IsDue(RowNumber row) const { return row < due_.size() && due_[row]; }
  uint32_t LastUseOf(RowNumber row) const;
  // The row is due no longer, and its followers go to the end of `heirs`.
  void Retire(RowNumber row, std::list<Copy>& heirs);

  RowStore& store_;
  const size_t payload_bytes_;
  MemoryBudget& budget_;

  size_t remaining_;
  std::vector<bool> due_;            // By row number.
  std::vector<uint32_t> last_uses_;  // The same, after KeepLastUses.
  RowNumber cursor_;                 // No due row comes before it.
  std::list<Copy> first_;
  absl::flat_hash_map<int64_t, std::list<Copy>, IdHash> followers_;  // By the id of a due row.
  size_t copies_ = 0;
  Charge charge_;
};

}  // namespace gradpool
