#include "model/tables/bulk.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "base/status.h"
#include "base/text/text.h"
#include "model/optimizers/state.h"
#include "spec/tables.h"

namespace gradpool {
namespace {

absl::Status CheckSightings(const Tensor& saved) {
  return CheckForm(saved, DType::kInt64, {saved.size() / kSightingsWidth, kSightingsWidth},
                   "state \"sightings\"");
}

// The rows of `tensor` at these rising positions.
Tensor RowsAt(const Tensor& tensor, const std::vector<size_t>& positions) {
  Shape shape = tensor.shape();
  if (std::ssize(positions) == shape[0]) return tensor;
  const size_t row_bytes = tensor.byte_size() / shape[0];
  shape[0] = std::ssize(positions);
  Tensor result = Tensor::Uninitialized(tensor.dtype(), shape);
  std::byte* out = result.mutable_data();
  for (const size_t row : positions)
    out = std::copy_n(tensor.data() + row * row_bytes, row_bytes, out);
  return result;
}

TableRows RowsAt(const TableRows& rows, const std::vector<size_t>& positions) {
  TableRows picked = {RowsAt(rows.ids, positions), RowsAt(rows.values, positions)};
  for (const auto& [name, value] : rows.state)
    picked.state[name] = HasRowForEachId(name) ? RowsAt(value, positions) : value;
  return picked;
}

// Of the rows of `ids` that begin with an id that is kept.
std::vector<size_t> PositionsOf(const Tensor& ids, size_t width,
                                absl::FunctionRef<bool(int64_t)> kept) {
  std::vector<size_t> positions;
  const std::span<const int64_t> values = ids.values<int64_t>();
  for (size_t row = 0; row * width < values.size(); ++row) {
    if (kept(values[row * width])) positions.push_back(row);
  }
  return positions;
}

absl::Status CheckRowForEachId(const Tensor& column, int64_t count, const std::string& what) {
  if (column.rank() > 0 && column.shape()[0] == count) return absl::OkStatus();
  return InvalidArgument("%s is %s, and needs a row for each of the %d ids", what, Describe(column),
                         count);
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
  const std::pair<const char*, Shape> ages[] = {
      {kIdleName, {count}}, {kLastUsedName, {count, 2}}, {kLastUsedAtName, {count}}};
  for (const auto& [name, wanted] : ages) {
    if (const auto entry = state.extract(name))
      GP_RETURN_IF_ERROR(CheckForm(entry.mapped(), DType::kInt64, wanted, "state " + Quote(name)));
  }
  if (const auto entry = state.extract(kSightingsName)) {
    GP_RETURN_IF_ERROR(CheckSightings(entry.mapped()));
  }
  return CheckOptimizerState(rule, table.dtype, shape, state);
}

absl::StatusOr<TableRows> FilterRows(const TableRows& rows, absl::FunctionRef<bool(int64_t)> kept) {
  const int64_t count = rows.ids.size();
  GP_RETURN_IF_ERROR(CheckForm(rows.ids, DType::kInt64, {count}, "the ids"));
  GP_RETURN_IF_ERROR(CheckRowForEachId(rows.values, count, "the tensor of values"));
  for (const auto& [name, value] : rows.state) {
    if (HasRowForEachId(name))
      GP_RETURN_IF_ERROR(CheckRowForEachId(value, count, "state " + Quote(name)));
  }
  TableRows filtered = RowsAt(rows, PositionsOf(rows.ids, 1, kept));
  if (const auto found = filtered.state.find(kSightingsName); found != filtered.state.end()) {
    Tensor& sightings = found->second;
    GP_RETURN_IF_ERROR(CheckSightings(sightings));
    sightings = RowsAt(sightings, PositionsOf(sightings, kSightingsWidth, kept));
  }
  return filtered;
}

}  // namespace gradpool
