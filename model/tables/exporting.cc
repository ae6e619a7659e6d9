// The methods of EmbeddingTable that hand many rows out.
#include <algorithm>
#include <cstring>
#include <tuple>
#include <utility>

#include "absl/numeric/int128.h"
#include "base/random.h"
#include "model/optimizers/state.h"
#include "model/tables/embedding_table.h"
#include "spec/tables.h"

namespace gradpool {
namespace {

constexpr size_t kBatchBytes = size_t{8} << 20;

// A tensor with a row for each id, and where that row lies in a payload.
struct ColumnOut {
  std::byte* values;
  size_t offset;
  size_t row_bytes;
};

uint64_t PartOfHash(uint64_t hash, uint64_t parts) {
  return absl::Uint128High64(absl::uint128(hash) * parts);
}

// The first and the last of the parts that have ids in a bucket.
std::pair<uint64_t, uint64_t> PartsInBucket(size_t bucket, uint64_t parts) {
  const uint64_t lowest = uint64_t{bucket} << (64 - RowIndex::kBucketBits);
  return {PartOfHash(lowest, parts),
          PartOfHash(lowest | UINT64_MAX >> RowIndex::kBucketBits, parts)};
}

// Removes those from `first` on that are of other parts than the query's.
void KeepPart(const RowQuery& query, const RowStore& store, size_t first,
              std::vector<RowNumber>& rows) {
  size_t kept = first;
  for (size_t i = first; i < rows.size(); ++i) {
    store.PrefetchAhead(std::span(rows).subspan(first), i - first, 0);
    if (PartOfHash(FixedHash(store.id(rows[i])), query.parts) == query.part) rows[kept++] = rows[i];
  }
  rows.resize(kept);
}

void SortByIds(const RowStore& store, std::vector<RowNumber>& rows) {
  std::vector<std::pair<int64_t, RowNumber>> by_id(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) by_id[i] = {store.id(rows[i]), rows[i]};
  std::ranges::sort(by_id);
  std::ranges::transform(by_id, rows.begin(), &std::pair<int64_t, RowNumber>::second);
}

// Replaces each place in a `last_used` by its rank among them all.
void RankPlaces(Tensor& last_used) {
  const std::span<int64_t> uses = last_used.mutable_values<int64_t>();
  std::vector<std::tuple<int64_t, int64_t, size_t>> order(uses.size() / 2);
  for (size_t i = 0; i < order.size(); ++i) order[i] = {uses[2 * i], uses[2 * i + 1], i};
  std::ranges::sort(order);
  for (int64_t rank = 0; rank < std::ssize(order); ++rank)
    uses[2 * std::get<size_t>(order[rank]) + 1] = rank;
}

}  // namespace

EmbeddingTable::Columns EmbeddingTable::ColumnsOfExport(bool with_state) const {
  return {.optimizer = with_state,
          .idle = with_state && evicts(),
          .last_used_at = with_state && options_.expire_after};
}

uint64_t EmbeddingTable::BytesPerRow(Columns columns) const {
  const uint64_t weights = options_.dim * SizeOf(options_.dtype);
  const uint64_t integers =
      1 + (columns.idle ? 1 : 0) + (columns.last_used ? 2 : 0) + (columns.last_used_at ? 1 : 0);
  // A master goes out beside the weights that it rounds to.
  const uint64_t state = format_.bytes - (format_.dtype == options_.dtype ? weights : 0);
  return integers * sizeof(int64_t) + weights + (columns.optimizer ? state : 0);
}

TableRows EmbeddingTable::Read(std::span<const RowNumber> numbers, Columns columns) const {
  const size_t bytes = columns.optimizer ? format_.bytes : options_.dim * SizeOf(format_.dtype);
  const auto row_at = [&](size_t i) {
    store().PrefetchAhead(numbers, i, bytes);
    return RowView::Of(store(), numbers[i]);
  };
  return Read(numbers.size(), row_at, columns, step_, rows_.now().step);
}

TableRows EmbeddingTable::Read(size_t count, absl::FunctionRef<RowView(size_t)> row_at,
                               Columns columns, int64_t step, uint32_t own_step) const {
  const Shape shape = {static_cast<int64_t>(count), options_.dim};
  TableRows rows = {Tensor::Uninitialized(DType::kInt64, {shape[0]}),
                    Tensor::Uninitialized(options_.dtype, shape)};
  std::vector<ColumnOut> floats;
  const auto add_floats = [&](const char* name, Field field, const Shape& column_shape) {
    Tensor& column = rows.state[name] = Tensor::Uninitialized(format_.dtype, column_shape);
    floats.push_back({column.mutable_data(), field.offset, field.count * SizeOf(format_.dtype)});
  };
  if (columns.optimizer && first_rule_ != nullptr) {
    PutTally(tally_, rows.state);
    if (NeedsMaster(options_.dtype))
      add_floats(kMasterName, {0, static_cast<size_t>(options_.dim)}, shape);
    for (size_t i = 0; i < kMaxSlots; ++i) {
      if (format_.slots[i].count == 0) continue;
      add_floats(first_rule_->slots[i].name, format_.slots[i], SlotShape(*first_rule_, shape));
    }
  }
  const auto add_integers = [&](bool is_wanted, const char* name, const Shape& column_shape) {
    if (!is_wanted) return std::span<int64_t>();
    return (rows.state[name] = Tensor::Uninitialized(DType::kInt64, column_shape))
        .mutable_values<int64_t>();
  };
  const auto ids = rows.ids.mutable_values<int64_t>();
  const auto idle = add_integers(columns.idle, kIdleName, {shape[0]});
  const auto uses = add_integers(columns.last_used, kLastUsedName, {shape[0], 2});
  const auto dates = add_integers(columns.last_used_at, kLastUsedAtName, {shape[0]});

  for (size_t i = 0; i < count; ++i) {
    const RowView row = row_at(i);
    ids[i] = row.id;
    ReadWeights(row.payload,
                rows.values.mutable_data() + i * options_.dim * SizeOf(options_.dtype));
    for (const ColumnOut& column : floats)
      std::memcpy(column.values + i * column.row_bytes, row.payload + column.offset,
                  column.row_bytes);
    const int64_t idle_steps = own_step - row.marks.step;
    if (columns.idle) idle[i] = idle_steps;
    if (columns.last_used) uses[2 * i] = step - idle_steps;
    if (columns.last_used) uses[2 * i + 1] = row.marks.place;
    if (columns.last_used_at) dates[i] = row.date;
  }
  return rows;
}

// Rows move only to lower numbers, so a pass from the highest down misses none that stays as it is.
uint64_t EmbeddingTable::Select(const RowQuery& query, std::vector<RowNumber>& selected) const {
  if (query.rest == 0) return 0;
  uint64_t below = query.numbering == numbering_ ? query.rest : UINT64_MAX;
  const size_t most =
      std::max<uint64_t>(query.most_bytes / BytesPerRow(ColumnsOfExport(query.with_state)), 1);
  if (query.since) {
    below = rows_.log().FindWritten(*query.since, store(), below, most, selected);
    if (query.parts > 1) KeepPart(query, store(), 0, selected);
  } else if (query.parts == 1) {
    below = std::min(below, size());
    while (below > 0 && selected.size() < most) selected.push_back(--below);
  } else {
    for (below = std::min(below, RowIndex::kBuckets); below > 0; --below) {
      const auto [first, last] = PartsInBucket(below - 1, query.parts);
      if (query.part < first || query.part > last) continue;
      if (selected.size() >= most) break;
      const size_t before = selected.size();
      std::ranges::copy(store().RowsInBucket(below - 1), std::back_inserter(selected));
      if (first != last) KeepPart(query, store(), before, selected);
    }
  }
  return below;
}

uint64_t EmbeddingTable::BytesOf(const RowQuery& query) const {
  if (query.since && !rows_.log().Knows(*query.since)) return 0;
  std::vector<RowNumber> selected;
  Select(query, selected);
  return selected.size() * BytesPerRow(ColumnsOfExport(query.with_state));
}

RowPage EmbeddingTable::Export(const RowQuery& query) const {
  const ChangeLog& log = rows_.log();
  RowPage page = {.edition = log.edition(),
                  .is_too_old = query.since && !log.Knows(*query.since),
                  .numbering = numbering_};
  std::vector<RowNumber> selected;
  if (!page.is_too_old) page.rest = Select(query, selected);
  if (!page.is_too_old && query.since && query.rest == UINT64_MAX)
    page.removed = log.RemovedSince(*query.since);
  if (query.is_sorted) SortByIds(store(), selected);
  page.rows = Read(selected, ColumnsOfExport(query.with_state));
  return page;
}

TableRows EmbeddingTable::Save() const {
  std::vector<RowNumber> all;
  Select({}, all);
  SortByIds(store(), all);
  Columns columns = ColumnsOfExport(/*with_state=*/true);
  columns.last_used = evicts();
  TableRows rows = Read(all, columns);
  if (columns.last_used) RankPlaces(rows.state.at(kLastUsedName));
  if (options_.admit_after > 1) rows.state[kSightingsName] = sightings_.Save();
  return rows;
}

uint64_t EmbeddingTable::SaveBytes() const {
  Columns columns = ColumnsOfExport(/*with_state=*/true);
  columns.last_used = evicts();
  return size() * BytesPerRow(columns) + sightings_.size() * kSightingsWidth * sizeof(int64_t);
}

TableIncrement EmbeddingTable::BeginSnapshot(SnapshotFor whom) {
  EndSnapshot(whom);
  Frozen frozen = {
      step_,
      rows_.now().step,
      tally_,
      {.optimizer = true, .last_used = true, .last_used_at = options_.expire_after.has_value()}};
  if (options_.admit_after > 1) frozen.sightings = sightings_.Save();
  const uint64_t sightings_bytes = frozen.sightings.value_or(Tensor()).byte_size();
  TableIncrement increment = {
      .rows = size(), .whole_bytes = size() * BytesPerRow(frozen.columns) + sightings_bytes};
  if (whom == SnapshotFor::kCheckpoint) {
    increment.snapshot = RandomId();
    if (frozen.sightings) frozen.unsaved_sightings = sightings_.TakeUnsaved();
    Baseline baseline =
        std::exchange(baseline_, {increment.snapshot, rows_.log().edition(), tally_});
    if (baseline.snapshot != 0 && rows_.log().Knows(baseline.edition)) {
      increment.base = baseline.snapshot;
      increment.removed = rows_.log().RemovedSince(baseline.edition);
      increment.deleted = std::move(baseline.deleted);
      increment.has_all_sightings = frozen.sightings && !frozen.unsaved_sightings;
      increment.bytes =
          rows_.CountUnsaved() * BytesPerRow(frozen.columns) +
          increment.removed.size() * sizeof(int64_t) +
          (frozen.unsaved_sightings ? frozen.unsaved_sightings->byte_size() : sightings_bytes);
      increment.is_empty =
          increment.bytes == 0 && !increment.has_all_sightings && baseline.tally == tally_;
    }
  }
  frozen.charge =
      budget_.Hold(sightings_bytes + frozen.unsaved_sightings.value_or(Tensor()).byte_size());
  rows_.BeginSnapshot(whom);
  frozen_.emplace(whom, std::move(frozen));
  return increment;
}

void EmbeddingTable::EndSnapshot(SnapshotFor whom) {
  frozen_.erase(whom);
  rows_.EndSnapshot(whom);
}

std::optional<TableRows> EmbeddingTable::NextOfSnapshot(SnapshotFor whom, bool only_increment) {
  if (!frozen_.contains(whom)) return std::nullopt;
  Frozen& frozen = frozen_.at(whom);
  RowSnapshot& snapshot = rows_.snapshot(whom);
  if (only_increment && !frozen.started) {
    snapshot.KeepOnlyUnsaved();
    if (frozen.unsaved_sightings) frozen.sightings = frozen.unsaved_sightings;
  }
  const int64_t unsent = frozen.sightings ? frozen.sightings->shape()[0] : 0;
  if (std::exchange(frozen.started, true) && snapshot.remaining() == 0 && unsent == 0) {
    EndSnapshot(whom);
    return std::nullopt;
  }
  constexpr int64_t kSightingBytes = kSightingsWidth * sizeof(int64_t);
  const int64_t sent = std::min<int64_t>(unsent, kBatchBytes / 2 / kSightingBytes);
  const RowSnapshot::Batch batch = snapshot.Next(
      std::max<size_t>((kBatchBytes - sent * kSightingBytes) / BytesPerRow(frozen.columns), 1));

  TableRows rows = Read(
      batch.rows.size(), [&](size_t i) { return batch.rows[i]; }, frozen.columns, frozen.step,
      frozen.own_step);
  if (first_rule_ != nullptr) {
    rows.state.erase(kMuProductName);
    PutTally(frozen.tally, rows.state);
  }
  if (frozen.sightings) {
    rows.state[kSightingsName] = frozen.sightings->Rows(0, sent);
    frozen.sightings = frozen.sightings->Rows(sent, unsent);
  }
  return rows;
}

}  // namespace gradpool
