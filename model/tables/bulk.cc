// The methods of EmbeddingTable that move many rows in or out.
#include "model/tables/bulk.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <tuple>
#include <utility>

#include "base/status.h"
#include "model/optimizers/state.h"
#include "model/tables/embedding_table.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

// int64[n, 2]: the step of each row's last use, and its place in the order of use.
constexpr char kLastUsedName[] = "last_used";
// As Sightings::Save gives it.
constexpr char kSightingsName[] = "sightings";

// A tensor with a row for each id, and where that row belongs in a payload.
struct Column {
  Tensor values;
  size_t offset;
  size_t row_bytes;
};

std::vector<size_t> Iota(size_t count) {
  std::vector<size_t> positions(count);
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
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
    const Tensor& saved = entry.mapped();
    GP_RETURN_IF_ERROR(
        CheckForm(saved, DType::kInt64, {saved.size() / 3, 3}, "state \"sightings\""));
  }
  return CheckOptimizerState(rule, table.dtype, shape, state);
}

bool EmbeddingTable::Share::Has(int64_t id) const {
  // Scrambled twice, so that the parts are even also among ids that were picked by their hash.
  return parts == 1 || Scramble(Scramble(id)) % parts == part;
}

absl::Status EmbeddingTable::Write(const TableRows& rows, std::span<const size_t> order) {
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
  for (const size_t i : order) {
    RowNumber& row = numbers[i];
    if (row == kNoRow) row = rows_.Find(ids[i]);
    if (row == kNoRow) row = Admit(ids[i]);
    rows_.Touch({&row, 1}, step_);
    ResetSlots(row);
    for (const Column& column : columns) {
      std::memcpy(rows_.payload(row) + column.offset, column.values.data() + i * column.row_bytes,
                  column.row_bytes);
    }
  }
  updates_ = UpdatesIn(rows.state, updates_);
  growth.Release();
  SettleCharge();
  return absl::OkStatus();
}

absl::Status EmbeddingTable::Import(const TableRows& rows, int64_t step) {
  step_ = step;
  GP_RETURN_IF_ERROR(Write(rows, Iota(rows.ids.size())));
  if (!deterministic_) EvictAboveMaxRows();
  SettleCharge();
  return absl::OkStatus();
}

absl::Status EmbeddingTable::Restore(const TableRows& rows, int64_t step) {
  step_ = step;
  if (const auto saved = rows.state.find(kSightingsName); saved != rows.state.end()) {
    if (options_.admit_after > 1) sightings_.Restore(saved->second);
  }
  std::vector<size_t> order = Iota(rows.ids.size());
  const auto saved = rows.state.find(kLastUsedName);
  if (saved == rows.state.end() || !rows_.ordered()) return Write(rows, order);

  const Tensor own_uses = saved->second.Clone();
  const auto uses = own_uses.values<int64_t>();
  std::ranges::sort(order, {},
                    [&](size_t i) { return std::tuple(uses[2 * i], uses[2 * i + 1], i); });
  GP_RETURN_IF_ERROR(Write(rows, order));
  for (const size_t i : order) {
    const RowNumber row = rows_.Find(rows.ids.values<int64_t>()[i]);
    const int64_t last_used = std::clamp(uses[2 * i], step - INT32_MAX / 2, step);
    if (row != kNoRow) rows_.set_last_used(row, last_used);
  }
  return absl::OkStatus();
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
  const auto count = static_cast<int64_t>(numbers.size());
  const Shape shape = {count, options_.dim};
  TableRows rows = {Tensor::Uninitialized(DType::kInt64, {count}),
                    Tensor::Uninitialized(options_.dtype, shape)};
  std::vector<Column> columns;
  const auto add_column = [&](const char* name, Field field, const Shape& column_shape) {
    rows.state[name] = Tensor::Uninitialized(format_.dtype, column_shape);
    columns.push_back({rows.state[name], field.offset, field.count * SizeOf(format_.dtype)});
  };
  if (with_state && first_rule_ != nullptr) {
    rows.state[kUpdatesName] = Tensor::Scalar(updates_);
    if (NeedsMaster(options_.dtype)) {
      add_column(kMasterName, {0, static_cast<size_t>(options_.dim)}, shape);
    }
    for (size_t i = 0; i < kMaxSlots; ++i) {
      if (format_.slots[i].count == 0) continue;
      add_column(first_rule_->slots[i].name, format_.slots[i], SlotShape(*first_rule_, shape));
    }
  }
  for (size_t i = 0; i < numbers.size(); ++i) {
    rows_.PrefetchAhead(numbers, i, format_.bytes);
    rows.ids.mutable_values<int64_t>()[i] = rows_.id(numbers[i]);
    ReadWeights(numbers[i], rows.values.mutable_data() + i * options_.dim * SizeOf(options_.dtype));
    for (Column& column : columns) {
      std::memcpy(column.values.mutable_data() + i * column.row_bytes,
                  rows_.payload(numbers[i]) + column.offset, column.row_bytes);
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
