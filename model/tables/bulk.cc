// The methods of EmbeddingTable that move many rows in or out.
#include "model/tables/bulk.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <tuple>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "model/optimizers/state.h"
#include "model/restoring.h"
#include "model/tables/embedding_table.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

// int64[n, 2]: the step of each row's last use, and its place in the order of use.
constexpr char kLastUsedName[] = "last_used";
// As Sightings::Save gives it.
constexpr char kSightingsName[] = "sightings";

constexpr size_t kBatchBytes = size_t{8} << 20;

// A tensor with a row for each id, and where that row belongs in a payload.
struct Column {
  Tensor values;
  size_t offset;
  size_t row_bytes;
};

absl::Status CheckSightings(const Tensor& saved) {
  return CheckForm(saved, DType::kInt64, {saved.size() / 3, 3}, "state \"sightings\"");
}

// The same forms, with no values to object to.
TableRows OutlineOf(const TableRows& rows) {
  TableRows outline = rows;
  outline.values = Tensor::Outline(rows.values.dtype(), rows.values.shape());
  for (auto& [name, value] : outline.state) {
    if (!IsTallyName(name)) value = Tensor::Outline(value.dtype(), value.shape());
  }
  return outline;
}

// The rows of `tensor` for which `ids[row * stride]` belongs to the shard.
Tensor RowsOfShard(const Tensor& tensor, std::span<const int64_t> ids, size_t stride, Shard shard) {
  std::vector<size_t> kept;
  for (size_t row = 0; row * stride < ids.size(); ++row) {
    if (ShardOfId(ids[row * stride], shard.count) == shard.index) kept.push_back(row);
  }
  if (kept.size() * stride == ids.size()) return tensor;
  Shape shape = tensor.shape();
  const size_t row_bytes = tensor.byte_size() / shape[0];
  shape[0] = static_cast<int64_t>(kept.size());
  Tensor result = Tensor::Uninitialized(tensor.dtype(), shape);
  std::byte* out = result.mutable_data();
  for (const size_t row : kept) out = std::copy_n(tensor.data() + row * row_bytes, row_bytes, out);
  return result;
}

}  // namespace

absl::Status CheckRows(const Layout::Entry& table, const Rule* rule, const TableRows& rows) {
  const int64_t count = rows.ids.size();
  const Shape shape = table.ShapeOfRows(count);
  GP_RETURN_IF_ERROR(CheckForm(rows.ids, DType::kInt64, {count}, "the ids"));
  const DType dtype = table.Takes(rows.values.dtype()) ? rows.values.dtype() : table.dtype;
  GP_RETURN_IF_ERROR(CheckForm(rows.values, dtype, shape, "the values"));
  // Rounded first, since a float32 may be too large for 16 bits.
  if (!rows.values.is_outline()) {
    GP_RETURN_IF_ERROR(CheckFinite(rows.values.Cast(table.dtype), "the values"));
  }

  NamedTensors state = rows.state;
  if (const auto entry = state.extract(kLastUsedName)) {
    GP_RETURN_IF_ERROR(CheckForm(entry.mapped(), DType::kInt64, {count, 2}, "state \"last_used\""));
  }
  if (const auto entry = state.extract(kSightingsName)) {
    GP_RETURN_IF_ERROR(CheckSightings(entry.mapped()));
  }
  return CheckOptimizerState(rule, table.dtype, shape, state);
}

absl::StatusOr<TableRows> ShareOfRows(const TableRows& rows, Shard shard) {
  const int64_t count = rows.ids.size();
  GP_RETURN_IF_ERROR(CheckForm(rows.ids, DType::kInt64, {count}, "the ids"));
  const auto share_of = [&](const Tensor& column,
                            const std::string& what) -> absl::StatusOr<Tensor> {
    if (column.rank() == 0 || column.shape()[0] != count) {
      return InvalidArgument("%s is %s, and needs a row for each of the %d ids", what,
                             Describe(column), count);
    }
    return RowsOfShard(column, rows.ids.values<int64_t>(), 1, shard);
  };
  TableRows share;
  GP_ASSIGN_OR_RETURN(share.ids, share_of(rows.ids, "the ids"));
  GP_ASSIGN_OR_RETURN(share.values, share_of(rows.values, "the tensor of values"));
  for (const auto& [name, value] : rows.state) {
    if (IsTallyName(name)) {
      share.state[name] = value;
    } else if (name == kSightingsName) {
      GP_RETURN_IF_ERROR(CheckSightings(value));
      share.state[name] = RowsOfShard(value, value.values<int64_t>(), 3, shard);
    } else {
      GP_ASSIGN_OR_RETURN(share.state[name], share_of(value, "state " + Quote(name)));
    }
  }
  return share;
}

bool EmbeddingTable::Share::Has(int64_t id) const {
  // Scrambled twice, so that the parts are even also among ids that were picked by their hash.
  return parts == 1 || Scramble(Scramble(id)) % parts == part;
}

absl::Status EmbeddingTable::Write(const TableRows& rows) {
  const Tensor own_ids = rows.ids.Clone();
  const auto ids = own_ids.values<int64_t>();
  std::vector<RowNumber> numbers = rows_.FindAll(ids);
  GP_ASSIGN_OR_RETURN(Charge growth, Reserve(std::ranges::count(numbers, kNoRow), 0));

  const size_t element = SizeOf(format_.dtype);
  const bool from_master = format_.dtype != options_.dtype && rows.values.dtype() == options_.dtype;
  std::vector<Column> columns = {
      {from_master ? MasterOf(rows.values, rows.state) : rows.values.Cast(format_.dtype), 0,
       options_.dim * element}};
  for (size_t i = 0; i < kMaxSlots; ++i) {
    const Field& slot = format_.slots[i];
    if (slot.count == 0 || !rows.state.contains(first_rule_->slots[i].name)) continue;
    columns.push_back({rows.state.at(first_rule_->slots[i].name).Cast(format_.dtype), slot.offset,
                       slot.count * element});
  }
  for (size_t i = 0; i < ids.size(); ++i) {
    RowNumber& row = numbers[i];
    if (row == kNoRow) row = rows_.Find(ids[i]);
    if (row == kNoRow) row = Admit(ids[i]);
    Touch({&row, 1});
    ResetSlots(row);
    for (const Column& column : columns) {
      std::memcpy(rows_.payload(row) + column.offset, column.values.data() + i * column.row_bytes,
                  column.row_bytes);
    }
  }
  tally_ = TallyIn(rows.state, tally_);
  growth.Release();
  SettleCharge();
  return absl::OkStatus();
}

absl::Status EmbeddingTable::Import(const TableRows& rows, int64_t step) {
  step_ = step;
  GP_RETURN_IF_ERROR(Write(rows));
  if (!deterministic_) EvictAboveMaxRows();
  SettleCharge();
  return absl::OkStatus();
}

absl::Status EmbeddingTable::Restore(const TableRows& rows, int64_t step) {
  GP_RETURN_IF_ERROR(Reserve(rows.ids.size(), 0).status());
  GP_RETURN_IF_ERROR(RestoreBatch(rows, step));
  FinishRestore();
  return absl::OkStatus();
}

absl::Status EmbeddingTable::RestoreBatch(const TableRows& rows, int64_t step) {
  const Layout::Entry entry = {
      .role = Layout::Role::kTable, .dtype = options_.dtype, .shape = {kUnknownDim, options_.dim}};
  GP_RETURN_IF_ERROR(WithContext(CheckRows(entry, first_rule_, OutlineOf(rows)), description_));
  step_ = step;
  const Tally before = tally_;
  const uint64_t needed = rows_.BytesAt(size() + rows.ids.size()) + sightings_.byte_size();
  if (needed > charge_.bytes() && FitsWhenRestored(needed - charge_.bytes(), budget_))
    charge_.ForceResize(needed);
  GP_RETURN_IF_ERROR(Write(rows));
  if (before.updates > tally_.updates) tally_ = before;
  if (const auto saved = rows.state.find(kSightingsName); saved != rows.state.end()) {
    if (options_.admit_after > 1) sightings_.Restore(saved->second);
    SettleCharge();
  }
  const auto saved = rows.state.find(kLastUsedName);
  if (saved == rows.state.end() || !rows_.ordered()) return absl::OkStatus();

  const auto uses = saved->second.values<int64_t>();
  const std::vector<RowNumber> numbers = rows_.FindAll(rows.ids.values<int64_t>());
  places_.resize(size());
  for (size_t i = 0; i < numbers.size(); ++i) {
    // A client may share the memory of the ids, and have changed them.
    if (numbers[i] == kNoRow) continue;
    rows_.set_last_used(numbers[i], std::clamp(uses[2 * i], step - INT32_MAX / 2, step));
    places_[numbers[i]] = std::clamp<int64_t>(uses[2 * i + 1], 0, UINT32_MAX);
  }
  return absl::OkStatus();
}

void EmbeddingTable::FinishRestore() {
  std::vector<uint32_t> places = std::exchange(places_, {});
  if (places.empty()) return;
  places.resize(size());
  // The places of different tables are comparable only within one step.
  std::vector<std::tuple<int32_t, uint32_t, RowNumber>> order;
  order.reserve(size());
  for (RowNumber row = 0; row < size(); ++row)
    order.emplace_back(-IdleSteps(row), places[row], row);
  std::ranges::sort(order);
  for (const auto& [recency, place, row] : order) rows_.Touch({&row, 1}, rows_.last_used(row));
}

void EmbeddingTable::BeginSnapshot(SnapshotFor whom) {
  EndSnapshot(whom);
  Tensor sightings = sightings_.Save();
  Charge charge = budget_.Hold(sightings.byte_size());
  snapshots_.emplace(whom, Frozen{RowSnapshot(rows_, format_.bytes, budget_), step_, tally_,
                                  std::move(sightings), std::move(charge)});
}

std::optional<TableRows> EmbeddingTable::NextOfSnapshot(SnapshotFor whom) {
  if (!snapshots_.contains(whom)) return std::nullopt;
  Frozen& frozen = snapshots_.at(whom);
  const int64_t unsent = frozen.sightings.shape()[0];
  if (std::exchange(frozen.started, true) && frozen.rows.remaining() == 0 && unsent == 0) {
    EndSnapshot(whom);
    return std::nullopt;
  }
  const Tensor sightings =
      frozen.sightings.Rows(0, std::min<int64_t>(unsent, kBatchBytes / 2 / (3 * sizeof(int64_t))));
  frozen.sightings = frozen.sightings.Rows(sightings.shape()[0], unsent);
  const uint64_t row_bytes = ExportBytesPerRow(/*with_state=*/true) + 2 * sizeof(int64_t);
  const RowSnapshot::Batch batch =
      frozen.rows.Next(std::max<size_t>((kBatchBytes - sightings.byte_size()) / row_bytes, 1));

  TableRows rows =
      Read(batch.rows.size(), [&](size_t i) { return batch.rows[i]; }, /*with_state=*/true);
  if (first_rule_ != nullptr) PutTally(frozen.tally, rows.state);
  if (options_.admit_after > 1) rows.state[kSightingsName] = sightings;
  if (!rows_.ordered()) return rows;
  Tensor& uses = rows.state[kLastUsedName] =
      Tensor::Uninitialized(DType::kInt64, {rows.ids.size(), 2});
  auto out = uses.mutable_values<int64_t>().begin();
  for (const RowSnapshot::Row& row : batch.rows) {
    *out++ = frozen.step - IdleSteps(row.last_used, frozen.step);
    *out++ = frozen.next_place++;
  }
  return rows;
}

std::vector<RowNumber> EmbeddingTable::SortedRows(Share share) const {
  std::vector<std::pair<int64_t, RowNumber>> by_id;
  for (RowNumber row = 0; row < size(); ++row) {
    if (const int64_t id = rows_.id(row); share.Has(id)) by_id.emplace_back(id, row);
  }
  std::ranges::sort(by_id);
  std::vector<RowNumber> numbers;
  numbers.reserve(by_id.size());
  for (const auto& [id, row] : by_id) numbers.push_back(row);
  return numbers;
}

TableRows EmbeddingTable::Read(std::span<const RowNumber> numbers, bool with_state) const {
  const auto row_at = [&](size_t i) {
    rows_.PrefetchAhead(numbers, i, format_.bytes);
    return RowSnapshot::Row{.id = rows_.id(numbers[i]), .payload = rows_.payload(numbers[i])};
  };
  return Read(numbers.size(), row_at, with_state);
}

TableRows EmbeddingTable::Read(size_t count, absl::FunctionRef<RowSnapshot::Row(size_t)> row_at,
                               bool with_state) const {
  const Shape shape = {static_cast<int64_t>(count), options_.dim};
  TableRows rows = {Tensor::Uninitialized(DType::kInt64, {shape[0]}),
                    Tensor::Uninitialized(options_.dtype, shape)};
  std::vector<Column> columns;
  const auto add_column = [&](const char* name, Field field, const Shape& column_shape) {
    rows.state[name] = Tensor::Uninitialized(format_.dtype, column_shape);
    columns.push_back({rows.state[name], field.offset, field.count * SizeOf(format_.dtype)});
  };
  if (with_state && first_rule_ != nullptr) {
    PutTally(tally_, rows.state);
    if (NeedsMaster(options_.dtype)) {
      add_column(kMasterName, {0, static_cast<size_t>(options_.dim)}, shape);
    }
    for (size_t i = 0; i < kMaxSlots; ++i) {
      if (format_.slots[i].count == 0) continue;
      add_column(first_rule_->slots[i].name, format_.slots[i], SlotShape(*first_rule_, shape));
    }
  }
  for (size_t i = 0; i < count; ++i) {
    const RowSnapshot::Row row = row_at(i);
    rows.ids.mutable_values<int64_t>()[i] = row.id;
    ReadWeights(row.payload,
                rows.values.mutable_data() + i * options_.dim * SizeOf(options_.dtype));
    for (Column& column : columns) {
      std::memcpy(column.values.mutable_data() + i * column.row_bytes, row.payload + column.offset,
                  column.row_bytes);
    }
  }
  return rows;
}

TableRows EmbeddingTable::Export(Share share, bool with_state) const {
  return Read(SortedRows(share), with_state);
}

TableRows EmbeddingTable::Save() const {
  const std::vector<RowNumber> numbers = SortedRows({});
  TableRows rows = Read(numbers, /*with_state=*/true);
  if (options_.admit_after > 1) rows.state[kSightingsName] = sightings_.Save();
  if (!rows_.ordered()) return rows;

  std::vector<RowNumber> places(size());
  RowNumber place = 0;
  for (RowNumber row = rows_.oldest(); row != kNoRow; row = rows_.NewerThan(row)) {
    places[row] = place++;
  }
  Tensor& uses = rows.state[kLastUsedName] =
      Tensor::Uninitialized(DType::kInt64, {rows.ids.size(), 2});
  auto out = uses.mutable_values<int64_t>().begin();
  for (const RowNumber row : numbers) {
    *out++ = step_ - IdleSteps(row);
    *out++ = places[row];
  }
  return rows;
}

uint64_t EmbeddingTable::ExportBytesPerRow(bool with_state) const {
  const uint64_t weights = options_.dim * SizeOf(options_.dtype);
  if (!with_state) return sizeof(int64_t) + weights;
  // A master goes out beside the weights that it rounds to.
  return sizeof(int64_t) + format_.bytes + (format_.dtype == options_.dtype ? 0 : weights);
}

uint64_t EmbeddingTable::ExportBytes(Share share, bool with_state) const {
  uint64_t count = share.parts == 1 ? size() : 0;
  for (RowNumber row = 0; share.parts > 1 && row < size(); ++row) {
    if (share.Has(rows_.id(row))) ++count;
  }
  return count * ExportBytesPerRow(with_state);
}

uint64_t EmbeddingTable::SaveBytes() const {
  const uint64_t memories = (rows_.ordered() ? 2 * size() : 0) + 3 * sightings_.size();
  return ExportBytes({}, /*with_state=*/true) + memories * sizeof(int64_t);
}

}  // namespace gradpool
