// The methods of EmbeddingTable that take many rows in.
#include <algorithm>
#include <cstring>
#include <utility>

#include "base/status.h"
#include "model/optimizers/state.h"
#include "model/restoring.h"
#include "model/tables/bulk.h"
#include "model/tables/embedding_table.h"
#include "spec/tables.h"

namespace gradpool {
namespace {

// Older rows count as this old, which is more than any evict_after.
constexpr int64_t kMostIdleSteps = INT32_MAX / 2;

// A tensor with a row for each id, and where that row belongs in a payload.
struct ColumnIn {
  Tensor values;
  size_t offset;
  size_t row_bytes;
};

// The same forms, with no values to object to.
TableRows OutlineOf(const TableRows& rows) {
  TableRows outline = rows;
  outline.values = Tensor::Outline(rows.values.dtype(), rows.values.shape());
  for (auto& [name, value] : outline.state) {
    if (!IsTallyName(name)) value = Tensor::Outline(value.dtype(), value.shape());
  }
  return outline;
}

// Empty if the state has no such entry.
std::span<const int64_t> EntryOf(const TableRows& rows, const char* name) {
  const auto found = rows.state.find(name);
  return found == rows.state.end() ? std::span<const int64_t>() : found->second.values<int64_t>();
}

}  // namespace

void EmbeddingTable::Backdate(const TableRows& rows, std::span<const RowNumber> numbers,
                              bool is_restored) {
  const auto idle = EntryOf(rows, kIdleName);
  const auto uses = is_restored ? EntryOf(rows, kLastUsedName) : std::span<const int64_t>();
  const auto dates = EntryOf(rows, kLastUsedAtName);
  const TrackedRows::Moment now = rows_.now();
  for (size_t i = 0; i < numbers.size(); ++i) {
    int64_t steps = 0;
    if (!uses.empty()) steps = step_ - std::clamp(uses[2 * i], step_ - kMostIdleSteps, step_);
    if (!idle.empty()) steps = std::clamp<int64_t>(idle[i], 0, kMostIdleSteps);
    int64_t place = steps == 0 ? store().marks(numbers[i]).place : 0;
    if (!uses.empty()) place = std::clamp<int64_t>(uses[2 * i + 1], 0, UINT32_MAX);
    rows_.Backdate(numbers[i], now.step - steps, place,
                   dates.empty() ? now.date : std::clamp<int64_t>(dates[i], 0, UINT32_MAX));
  }
}

absl::Status EmbeddingTable::Write(const TableRows& rows, bool is_restored, bool has_room) {
  const Tensor own_ids = rows.ids.Clone();
  const auto ids = own_ids.values<int64_t>();
  std::vector<RowNumber> numbers = store().FindAll(ids);
  std::vector<size_t> absent;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (numbers[i] == kNoRow) absent.push_back(i);
  }
  absl::StatusOr<Charge> growth = Reserve(absent.size(), 0);
  if (!has_room || absent.size() > RowStore::kMaxRows - size()) GP_RETURN_IF_ERROR(growth.status());

  const size_t element = SizeOf(format_.dtype);
  const bool from_master = format_.dtype != options_.dtype && rows.values.dtype() == options_.dtype;
  std::vector<ColumnIn> columns = {
      {from_master ? MasterOf(rows.values, rows.state) : rows.values.Cast(format_.dtype), 0,
       options_.dim * element}};
  bool has_all_slots = true;
  for (size_t i = 0; i < kMaxSlots; ++i) {
    const Field& slot = format_.slots[i];
    if (slot.count == 0) continue;
    const auto given = rows.state.find(first_rule_->slots[i].name);
    has_all_slots &= given != rows.state.end();
    if (given != rows.state.end())
      columns.push_back({given->second.Cast(format_.dtype), slot.offset, slot.count * element});
  }

  // A standby's first rows are of the edition that it starts at.
  if (!is_restored) rows_.log().BeginEdition();
  for (size_t i = 0; sightings_.size() > 0 && i < absent.size(); ++i)
    sightings_.Forget(ids[absent[i]]);
  rows_.InsertAll(ids, absent, numbers);
  const RowMarks marks = rows_.BeginWrite(numbers);
  for (size_t i = 0; i < ids.size(); ++i) {
    store().marks(numbers[i]) = TrackedRows::MarksOf(marks, i);
    if (!has_all_slots) ResetSlots(numbers[i]);
    for (const ColumnIn& column : columns) {
      std::memcpy(store().payload(numbers[i]) + column.offset,
                  column.values.data() + i * column.row_bytes, column.row_bytes);
    }
  }
  Backdate(rows, numbers, is_restored);
  tally_ = TallyIn(rows.state, tally_);
  growth = Charge();
  SettleCharge();
  return absl::OkStatus();
}

absl::Status EmbeddingTable::Import(const TableRows& rows, int64_t step) {
  SetStep(step);
  GP_RETURN_IF_ERROR(Write(rows, /*is_restored=*/false, /*has_room=*/false));
  if (!deterministic_) EvictAboveMaxRows();
  SettleCharge();
  return absl::OkStatus();
}

absl::Status EmbeddingTable::Restore(const TableRows& rows, int64_t step) {
  GP_RETURN_IF_ERROR(Reserve(rows.ids.size(), 0).status());
  return RestoreBatch(rows, step);
}

absl::Status EmbeddingTable::RestoreBatch(const TableRows& rows, int64_t step, bool has_room) {
  const Layout::Entry entry = {
      .role = Layout::Role::kTable, .dtype = options_.dtype, .shape = {kUnknownDim, options_.dim}};
  GP_RETURN_IF_ERROR(WithContext(CheckRows(entry, first_rule_, OutlineOf(rows)), description_));
  SetStep(step);
  const Tally before = tally_;
  const uint64_t needed = rows_.BytesAt(size() + rows.ids.size()) + sightings_.byte_size();
  has_room |= needed > charge_.bytes() && FitsWhenRestored(needed - charge_.bytes(), budget_);
  GP_RETURN_IF_ERROR(Write(rows, /*is_restored=*/true, has_room));
  if (before.updates > tally_.updates) tally_ = before;
  if (const auto saved = rows.state.find(kSightingsName); saved != rows.state.end()) {
    if (options_.admit_after > 1) sightings_.Restore(saved->second);
    SettleCharge();
  }
  return absl::OkStatus();
}

void EmbeddingTable::MarkSaved(uint64_t snapshot) {
  rows_.MarkAllSaved();
  baseline_ = {snapshot, rows_.log().edition(), tally_};
}

}  // namespace gradpool
