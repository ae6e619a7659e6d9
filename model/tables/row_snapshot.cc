#include "model/tables/row_snapshot.h"

#include <algorithm>
#include <utility>

namespace gradpool {

RowSnapshot::RowSnapshot(const RowStore& store, size_t payload_bytes, RowSet unsaved,
                         MemoryBudget& budget)
    : store_(store),
      payload_bytes_(payload_bytes),
      budget_(budget),
      due_(RowSet::All(store.size())),
      unsaved_(std::move(unsaved)),
      num_due_(store.size()) {
  SettleCharge();
}

void RowSnapshot::KeepOnlyUnsaved() {
  due_.Intersect(unsaved_);
  num_due_ = due_.Count();
  std::erase_if(copies_, [](const Copy& copy) { return !copy.is_unsaved; });
}

RowSnapshot::Batch RowSnapshot::Next(size_t most) {
  Batch batch;
  batch.rows.reserve(std::min(most, remaining()));
  for (; batch.rows.size() < most && !copies_.empty(); copies_.pop_back()) {
    batch.rows.push_back(copies_.back().row);
    batch.rows.back().payload =
        batch.payloads.emplace_back(std::move(copies_.back().payload)).data();
  }
  for (; batch.rows.size() < most && num_due_ > 0; --num_due_) {
    cursor_ = due_.Lowest(cursor_);
    due_.Erase(cursor_);
    batch.rows.push_back(RowView::Of(store_, cursor_));
  }
  SettleCharge();
  return batch;
}

void RowSnapshot::CopyIfDue(RowNumber row) {
  if (!due_.Has(row)) return;
  const RowView view = RowView::Of(store_, row);
  copies_.push_back({view, {view.payload, view.payload + payload_bytes_}, unsaved_.Has(row)});
  due_.Erase(row);
  --num_due_;
}

void RowSnapshot::NoteErasure(RowNumber row, RowNumber last) {
  due_.NoteErasure(row, last);
  unsaved_.NoteErasure(row, last);
  if (due_.Has(row)) cursor_ = std::min(cursor_, row);
}

void RowSnapshot::SettleCharge() {
  // With the slack of the vector of copies, and the allocator's share.
  constexpr size_t kBookkeepingBytes = 2 * sizeof(Copy);
  const uint64_t bytes = due_.byte_size() + unsaved_.byte_size() +
                         copies_.size() * (payload_bytes_ + kBookkeepingBytes);
  if (bytes != charge_.bytes()) charge_ = budget_.Hold(bytes);
}

}  // namespace gradpool
