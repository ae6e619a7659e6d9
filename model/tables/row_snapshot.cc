#include "model/tables/row_snapshot.h"

#include <algorithm>

namespace gradpool {
namespace {

// A copy's list node, its entry among the followers, and the allocator's share.
constexpr size_t kBookkeepingBytes = 128;

}  // namespace

RowSnapshot::RowSnapshot(RowStore& store, size_t payload_bytes, MemoryBudget& budget)
    : store_(store),
      payload_bytes_(payload_bytes),
      budget_(budget),
      remaining_(store.size()),
      due_(store.size(), true),
      cursor_(store.ordered() ? store.oldest() : 0) {
  SettleCharge();
}

uint32_t RowSnapshot::LastUseOf(RowNumber row) const {
  if (!store_.ordered()) return 0;
  return last_uses_.empty() ? store_.last_used(row) : last_uses_[row];
}

void RowSnapshot::Retire(RowNumber row, std::list<Copy>& heirs) {
  due_[row] = false;
  if (!store_.ordered()) return;
  if (row == cursor_) cursor_ = store_.NewerThan(row);
  if (followers_.empty()) return;
  if (const auto found = followers_.find(store_.id(row)); found != followers_.end()) {
    heirs.splice(heirs.end(), found->second);
    followers_.erase(found);
  }
}

RowSnapshot::Batch RowSnapshot::Next(size_t most) {
  Batch batch;
  const size_t count = std::min(most, remaining_);
  batch.rows.reserve(count);
  while (batch.rows.size() < count) {
    if (!first_.empty()) {
      const Copy& copy = first_.front();
      batch.rows.push_back({copy.id, copy.last_used, copy.payload.data()});
      batch.copies.splice(batch.copies.end(), first_, first_.begin());
      continue;
    }
    while (!store_.ordered() && !due_[cursor_]) ++cursor_;
    batch.rows.push_back({store_.id(cursor_), LastUseOf(cursor_), store_.payload(cursor_)});
    Retire(cursor_, first_);
  }
  remaining_ -= count;
  copies_ -= batch.copies.size();
  SettleCharge();
  return batch;
}

void RowSnapshot::CopyIfDue(RowNumber row) {
  if (!IsDue(row)) return;
  std::list<Copy>& heirs =
      !store_.ordered() || row == cursor_ ? first_ : followers_[store_.id(store_.OlderThan(row))];
  const std::byte* payload = store_.payload(row);
  heirs.push_back({store_.id(row), LastUseOf(row), {payload, payload + payload_bytes_}});
  ++copies_;
  Retire(row, heirs);
}

void RowSnapshot::NoteMove(RowNumber last, RowNumber row) {
  if (!IsDue(last)) return;
  due_[last] = false;
  due_[row] = true;
  if (!last_uses_.empty()) last_uses_[row] = last_uses_[last];
  if (cursor_ == last) cursor_ = row;
}

void RowSnapshot::KeepLastUses() {
  if (!store_.ordered() || !last_uses_.empty()) return;
  last_uses_.resize(due_.size());
  for (RowNumber row = 0; row < due_.size(); ++row) {
    if (due_[row]) last_uses_[row] = store_.last_used(row);
  }
}

void RowSnapshot::SettleCharge() {
  const uint64_t bytes = due_.size() / 8 + last_uses_.size() * sizeof(uint32_t) +
                         copies_ * (payload_bytes_ + kBookkeepingBytes);
  if (bytes != charge_.bytes()) charge_ = budget_.Hold(bytes);
}

}  // namespace gradpool
