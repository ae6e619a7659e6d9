#include "model/tables/tracked_rows.h"

#include <utility>

namespace gradpool {
namespace {

// Bounds the memory that a search for old rows takes.
constexpr size_t kMostErasedAtOnce = 8192;

}  // namespace

uint64_t TrackedRows::BytesAt(size_t rows) const {
  if (rows == 0) return 0;
  return store_.BytesAt(rows) + log_.byte_size() + rows / 8 +
         RecentLookups::BytesAt(rows * payload_bytes_) + (by_step_ ? by_step_->byte_size() : 0) +
         (by_date_ ? by_date_->byte_size() : 0);
}

void TrackedRows::set_now(Moment now) {
  if (now.step != now_.step) next_place_ = 0;
  now_ = now;
}

LastUse TrackedRows::ByStep(RowNumber row) const {
  const RowMarks& marks = store_.marks(row);
  return {uint64_t{marks.step} << 32 | marks.place, store_.id(row)};
}

void TrackedRows::NoteAge(RowNumber row) {
  if (by_step_) by_step_->Note(row, ByStep(row));
  if (by_date_) by_date_->Note(row, ByDate(row));
}

void TrackedRows::IndexAges(bool by_step, bool by_date) {
  if (by_step == by_step_.has_value() && by_date == by_date_.has_value()) return;
  has_undated_ |= by_date && !by_date_;
  if (!by_date) store_.ForgetDates();
  by_step_ = by_step ? std::optional(AgeIndex()) : std::nullopt;
  by_date_ = by_date ? std::optional(AgeIndex()) : std::nullopt;
  for (RowNumber row = 0; row < store_.size(); ++row) NoteAge(row);
}

RowMarks TrackedRows::TakePlaces(size_t count) {
  const RowMarks first = {now_.step, next_place_, static_cast<uint32_t>(log_.edition())};
  next_place_ = MarksOf(first, count).place;
  return first;
}

void TrackedRows::BeforeUse(RowNumber row) {
  for (auto& [whom, snapshot] : snapshots_) snapshot.CopyIfDue(row);
  unsaved_.Insert(row);
  if (by_date_) store_.set_date(row, now_.date);
}

void TrackedRows::InsertAll(std::span<const int64_t> ids, std::span<const size_t> positions,
                            std::span<RowNumber> rows) {
  const size_t first = store_.size();
  store_.InsertAll(ids, positions, rows);
  const RowMarks marks = TakePlaces(store_.size() - first);
  for (RowNumber row = first; row < store_.size(); ++row) {
    store_.marks(row) = MarksOf(marks, row - first);
    BeforeUse(row);
    log_.Note(row);
    NoteAge(row);
  }
}

void TrackedRows::Use(std::span<const RowNumber> rows) {
  const RowMarks first = TakePlaces(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    if (rows[i] == kNoRow) continue;
    BeforeUse(rows[i]);
    RowMarks& marks = store_.marks(rows[i]);
    marks = {first.step, MarksOf(first, i).place, marks.edition};
  }
}

RowMarks TrackedRows::BeginWrite(std::span<const RowNumber> rows) {
  for (const RowNumber row : rows) {
    if (row == kNoRow) continue;
    BeforeUse(row);
    log_.Note(row);
  }
  return TakePlaces(rows.size());
}

void TrackedRows::Backdate(RowNumber row, uint32_t step, uint32_t place, uint32_t date) {
  RowMarks& marks = store_.marks(row);
  marks = {step, place, marks.edition};
  if (step == now_.step) next_place_ = std::max(next_place_, MarksOf(marks, 1).place);
  if (by_date_) store_.set_date(row, date);
  has_undated_ |= by_date_ && date == 0;
  NoteAge(row);
}

void TrackedRows::Erase(std::span<const int64_t> ids) {
  // Each erasure moves a row, so the numbers are of no use. But the search fills the cache.
  store_.FindAll(ids);
  for (const int64_t id : ids) {
    const RowNumber row = store_.Find(id);
    if (row == kNoRow) continue;
    for (auto& [whom, snapshot] : snapshots_) snapshot.CopyIfDue(row);
    store_.Erase(row);
    recent_.Forget();
    const auto last = static_cast<RowNumber>(store_.size());
    for (auto& [whom, snapshot] : snapshots_) snapshot.NoteErasure(row, last);
    unsaved_.NoteErasure(row, last);
    log_.NoteRemoval(id, store_.size());
    if (by_step_) by_step_->Truncate(store_.size());
    if (by_date_) by_date_->Truncate(store_.size());
    if (row == last) continue;
    log_.Note(row);
    NoteAge(row);
  }
}

void TrackedRows::EraseOldestAbove(size_t rows) {
  while (by_step_ && store_.size() > rows) {
    Erase(by_step_->TakeOldest(std::min(store_.size() - rows, kMostErasedAtOnce), std::nullopt,
                               store_.size(), [this](RowNumber row) { return ByStep(row); }));
  }
}

void TrackedRows::EraseUnusedAfterStep(uint32_t step) {
  const LastUse limit = {uint64_t{step} << 32 | UINT32_MAX, INT64_MAX};
  for (size_t before = 0; by_step_ && std::exchange(before, store_.size()) != store_.size();) {
    Erase(by_step_->TakeOldest(kMostErasedAtOnce, limit, store_.size(),
                               [this](RowNumber row) { return ByStep(row); }));
  }
}

void TrackedRows::EraseUnusedAfterDate(uint32_t date) {
  for (RowNumber row = 0; has_undated_ && row < store_.size(); ++row) {
    if (store_.date(row) == 0) BeforeUse(row);
  }
  has_undated_ = false;
  for (size_t before = 0; by_date_ && std::exchange(before, store_.size()) != store_.size();) {
    Erase(by_date_->TakeOldest(kMostErasedAtOnce, LastUse{date, INT64_MAX}, store_.size(),
                               [this](RowNumber row) { return ByDate(row); }));
  }
}

void TrackedRows::BeginSnapshot(SnapshotFor whom) {
  EndSnapshot(whom);
  RowSet unsaved = whom == SnapshotFor::kCheckpoint ? std::exchange(unsaved_, {}) : RowSet();
  snapshots_.try_emplace(whom, store_, payload_bytes_, std::move(unsaved), budget_);
}

void TrackedRows::SettleSnapshots() {
  for (auto& [whom, snapshot] : snapshots_) snapshot.SettleCharge();
}

}  // namespace gradpool
