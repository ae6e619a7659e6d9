#include "client/splitter.h"

#include <algorithm>
#include <utility>

namespace gradpool::client {
namespace {

using Cut = Placement::Cut;

Shape WithRows(Shape shape, int64_t rows) {
  shape.front() = rows;
  return shape;
}

// Whether the slices are rows of a tensor of this shape, whose first dimension may be unknown.
bool Fits(const IndexedSlices& slices, const Shape& shape) {
  const Tensor& indices = slices.indices;
  if (indices.is_outline() || slices.values.is_outline() || indices.dtype() != DType::kInt64 ||
      indices.rank() != 1 || slices.values.shape() != WithRows(shape, indices.size())) {
    return false;
  }
  if (slices.dense_shape && !PartialShape(shape).Admits(*slices.dense_shape) &&
      *slices.dense_shape != WithRows(shape, kUnknownDim)) {
    return false;
  }
  const auto is_a_row = [&](int64_t index) { return index >= 0 && index < shape.front(); };
  return shape.front() == kUnknownDim || std::ranges::all_of(indices.values<int64_t>(), is_a_row);
}

std::optional<Gradient> TakePiece(const Cut& cut, const Gradient& gradient,
                                  const Placement::Piece& piece) {
  if (!cut.is_split()) return gradient;
  if (const auto* dense = std::get_if<Tensor>(&gradient)) {
    if (dense->shape() != cut.shape) return std::nullopt;
    return cut.Take(*dense, piece);
  }
  const auto& slices = std::get<IndexedSlices>(gradient);
  if (!Fits(slices, cut.shape)) return std::nullopt;
  const int64_t stride = cut.rows_per_row();
  std::vector<int64_t> indices;
  std::vector<int64_t> positions;
  for (int64_t i = 0; i < slices.indices.size(); ++i) {
    const int64_t first = slices.indices.values<int64_t>()[i] * stride;
    for (int64_t row = std::max(first, piece.begin); row < std::min(first + stride, piece.end);
         ++row) {
      indices.push_back(row - piece.begin);
      positions.push_back(i * stride + row - first);
    }
  }
  const Tensor rows = slices.values.Reshape(WithRows(cut.grid, slices.indices.size() * stride));
  return IndexedSlices{Tensor::Vector(indices), PickRows(rows, positions)};
}

// Takes slices that are sorted and unique, and name all of the grid's rows for any row they touch.
std::optional<Gradient> JoinSlices(const Cut& cut, const std::vector<IndexedSlices>& taken) {
  const int64_t stride = cut.rows_per_row();
  std::vector<int64_t> indices;
  std::vector<Tensor> values;
  Routes routes;
  int64_t position = 0;
  for (size_t i = 0; i < taken.size(); ++i) {
    if (!Fits(taken[i], cut.ShapeOf(cut.pieces[i]))) return std::nullopt;
    values.push_back(taken[i].values);
    routes.emplace_back();
    for (const int64_t index : taken[i].indices.values<int64_t>()) {
      if (position % stride == 0) indices.push_back((cut.pieces[i].begin + index) / stride);
      routes.back().push_back(position++);
    }
  }
  const std::optional<Tensor> rows = PlaceRows(values, routes);
  if (!rows || position % stride != 0) return std::nullopt;
  return IndexedSlices{Tensor::Vector(indices),
                       rows->Reshape(WithRows(cut.shape, position / stride)), cut.shape};
}

template <typename T>
std::optional<std::vector<T>> AllOfKind(const std::vector<Gradient>& gradients) {
  std::vector<T> all;
  for (const Gradient& gradient : gradients) {
    if (!std::holds_alternative<T>(gradient)) return std::nullopt;
    all.push_back(std::get<T>(gradient));
  }
  return all;
}

// What each of a variable's pieces has under its name, for those that have anything.
template <typename T>
std::vector<T> PiecesOf(const std::string& name, const Cut& cut,
                        const std::vector<std::map<std::string, T>>& shares) {
  std::vector<T> taken;
  for (const Placement::Piece& piece : cut.pieces) {
    const auto found = shares[piece.shard].find(name);
    if (found != shares[piece.shard].end()) taken.push_back(found->second);
  }
  return taken;
}

std::optional<NamedTensors> JoinOptimizerState(const Cut& cut,
                                               const std::vector<NamedTensors>& taken) {
  NamedTensors state;
  for (const auto& [slot, unused] : taken.front()) {
    std::vector<Tensor> pieces;
    for (const NamedTensors& piece : taken) {
      if (piece.contains(slot)) pieces.push_back(piece.at(slot));
    }
    const std::optional<Tensor> whole = cut.Join(pieces);
    if (!whole) return std::nullopt;
    state[slot] = *whole;
  }
  return state;
}

// What shard 0 alone has of a state.
void CopyWhatIsWhole(const ModelState& from, ModelState& to) {
  to.hyperparameters = from.hyperparameters;
  to.data = from.data;
  to.claims = from.claims;
  to.extras = from.extras;
}

}  // namespace

Splitter::Splitter(const ModelSpec& spec, int shards)
    : tables_(spec.tables), placement_(spec, shards) {}

const Cut* Splitter::CutOf(const std::string& name) const {
  const auto found = placement_.cuts().find(name);
  return found == placement_.cuts().end() ? nullptr : &found->second;
}

Splitter::Shares<NamedTensors> Splitter::Split(const NamedTensors& variables) const {
  std::vector<NamedTensors> shares(shards());
  for (const auto& [name, value] : variables) {
    const Cut* cut = CutOf(name);
    if (cut == nullptr || value.shape() != cut->shape || value.is_outline()) return std::nullopt;
    for (const Placement::Piece& piece : cut->pieces)
      shares[piece.shard][name] = *cut->Take(value, piece);
  }
  return shares;
}

Splitter::Shares<NamedGradients> Splitter::Split(const NamedGradients& gradients) const {
  std::vector<NamedGradients> shares(shards());
  for (const auto& [name, gradient] : gradients) {
    const Cut* cut = CutOf(name);
    if (cut == nullptr) {
      const auto* slices = std::get_if<IndexedSlices>(&gradient);
      if (slices == nullptr || !SplitTableSlices(name, *slices, shares)) return std::nullopt;
      continue;
    }
    for (const Placement::Piece& piece : cut->pieces) {
      std::optional<Gradient> taken = TakePiece(*cut, gradient, piece);
      if (!taken) return std::nullopt;
      shares[piece.shard].emplace(name, *std::move(taken));
    }
  }
  return shares;
}

bool Splitter::SplitTableSlices(const std::string& name, const IndexedSlices& slices,
                                std::vector<NamedGradients>& shares) const {
  const auto table = tables_.find(name);
  if (table == tables_.end() || !Fits(slices, {kUnknownDim, table->second.dim})) return false;
  const Routes routes = RouteIds(slices.indices, shards());
  for (int shard = 0; shard < shards(); ++shard) {
    shares[shard].emplace(name, IndexedSlices{PickRows(slices.indices, routes[shard]),
                                              PickRows(slices.values, routes[shard])});
  }
  return true;
}

Splitter::Shares<TableRows> Splitter::Split(const std::string& table, const TableRows& rows) const {
  const auto found = tables_.find(table);
  if (found == tables_.end() || rows.values.shape() != Shape{rows.ids.size(), found->second.dim})
    return std::nullopt;
  return SplitRows(rows, shards());
}

Splitter::Shares<ModelState> Splitter::Split(const ModelState& state) const {
  Shares<NamedTensors> variables = Split(state.variables);
  if (!variables || state.variables.size() != placement_.cuts().size()) return std::nullopt;
  std::vector<ModelState> shares(shards());
  for (int shard = 0; shard < shards(); ++shard)
    shares[shard] = {state.step, std::move((*variables)[shard])};
  CopyWhatIsWhole(state, shares.front());

  for (const auto& [name, slots] : state.optimizer_state) {
    const Cut* cut = CutOf(name);
    if (cut == nullptr) return std::nullopt;
    for (const Placement::Piece& piece : cut->pieces) {
      for (const auto& [slot, value] : slots) {
        // A variable that is split has more elements, so this is a count, of whatever rank.
        const std::optional<Tensor> taken = value.size() == 1 ? value : cut->Take(value, piece);
        if (!taken) return std::nullopt;
        shares[piece.shard].optimizer_state[name][slot] = *taken;
      }
    }
  }
  for (const auto& [name, rows] : state.tables) {
    Shares<TableRows> split = Split(name, rows);
    if (!split) return std::nullopt;
    for (int shard = 0; shard < shards(); ++shard)
      shares[shard].tables[name] = std::move((*split)[shard]);
  }
  return shares;
}

std::optional<Splitter::Lookup> Splitter::SplitLookup(const NamedTensors& ids) const {
  Lookup lookup = {std::vector<NamedTensors>(shards())};
  for (const auto& [name, wanted] : ids) {
    const auto table = tables_.find(name);
    if (table == tables_.end() || wanted.dtype() != DType::kInt64 || wanted.is_outline())
      return std::nullopt;
    auto& [shape, routes] = lookup.tables[name] = {wanted.shape(), RouteIds(wanted, shards())};
    shape.push_back(table->second.dim);
    if (!ByteSize(table->second.dtype, shape).ok()) return std::nullopt;
    const Tensor flat = wanted.Reshape({wanted.size()});
    for (int shard = 0; shard < shards(); ++shard)
      lookup.ids[shard][name] = PickRows(flat, routes[shard]);
  }
  return lookup;
}

std::optional<NamedTensors> Splitter::JoinLookup(const Lookup& lookup,
                                                 const std::vector<NamedTensors>& rows) {
  NamedTensors joined;
  for (const auto& [name, table] : lookup.tables) {
    std::vector<Tensor> picked;
    for (const NamedTensors& share : rows) {
      if (!share.contains(name)) return std::nullopt;
      picked.push_back(share.at(name));
    }
    const std::optional<Tensor> placed = PlaceRows(picked, table.second);
    if (!placed || placed->size() != NumElements(table.first)) return std::nullopt;
    joined[name] = placed->Reshape(table.first);
  }
  return joined;
}

std::optional<NamedTensors> Splitter::Join(const std::vector<NamedTensors>& shares) const {
  NamedTensors joined;
  size_t unused = 0;
  for (const NamedTensors& share : shares) unused += share.size();
  for (const auto& [name, cut] : placement_.cuts()) {
    const std::vector<Tensor> taken = PiecesOf(name, cut, shares);
    if (taken.empty()) continue;
    std::optional<Tensor> whole = cut.Join(taken);
    if (!whole || whole->shape() != cut.shape) return std::nullopt;
    joined.emplace_hint(joined.end(), name, *std::move(whole));
    unused -= taken.size();
  }
  if (unused > 0) return std::nullopt;
  return joined;
}

std::optional<NamedGradients> Splitter::Join(const std::vector<NamedGradients>& shares) const {
  NamedGradients joined;
  for (const auto& [name, cut] : placement_.cuts()) {
    const std::vector<Gradient> taken = PiecesOf(name, cut, shares);
    if (taken.empty()) continue;
    if (taken.size() != cut.pieces.size()) return std::nullopt;
    std::optional<Gradient> whole;
    if (!cut.is_split()) {
      whole = taken.front();
    } else if (const auto dense = AllOfKind<Tensor>(taken)) {
      whole = cut.Join(*dense);
    } else if (const auto sparse = AllOfKind<IndexedSlices>(taken)) {
      whole = JoinSlices(cut, *sparse);
    }
    if (!whole) return std::nullopt;
    joined.emplace(name, *std::move(whole));
  }
  for (const auto& [name, table] : tables_) {
    std::vector<TableRows> rows;
    for (const NamedGradients& share : shares) {
      const auto* slices =
          share.contains(name) ? std::get_if<IndexedSlices>(&share.at(name)) : nullptr;
      if (slices != nullptr) rows.push_back({slices->indices, slices->values});
    }
    if (rows.empty()) continue;
    const std::optional<TableRows> whole = JoinRows(rows);
    if (!whole) return std::nullopt;
    joined.emplace(name, IndexedSlices{whole->ids, whole->values});
  }
  return joined;
}

std::optional<ModelState> Splitter::Join(const std::vector<ModelState>& shares) const {
  std::vector<NamedTensors> variables;
  std::vector<std::map<std::string, NamedTensors>> optimizer_states;
  std::map<std::string, std::vector<TableRows>> tables;
  for (const ModelState& share : shares) {
    variables.push_back(share.variables);
    optimizer_states.push_back(share.optimizer_state);
    for (const auto& [name, rows] : share.tables) tables[name].push_back(rows);
  }
  std::optional<NamedTensors> values = Join(variables);
  if (!values) return std::nullopt;
  ModelState state = {.step = shares.front().step, .variables = *std::move(values)};
  CopyWhatIsWhole(shares.front(), state);
  for (const auto& [name, cut] : placement_.cuts()) {
    const std::vector<NamedTensors> taken = PiecesOf(name, cut, optimizer_states);
    if (taken.empty()) continue;
    std::optional<NamedTensors> whole = JoinOptimizerState(cut, taken);
    if (!whole) return std::nullopt;
    state.optimizer_state[name] = *std::move(whole);
  }
  for (const auto& [name, rows] : tables) {
    std::optional<TableRows> whole = JoinRows(rows);
    if (!whole) return std::nullopt;
    state.tables[name] = *std::move(whole);
  }
  return state;
}

}  // namespace gradpool::client
