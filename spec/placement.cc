#include "spec/placement.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/scramble.h"
#include "spec/hyperparameters.h"

namespace gradpool {
namespace {

// A variable that stays whole is at most this part of a shard's share, and a row of a grid at most
// this part of a piece. Together they keep the shards within 10% of each other.
constexpr int64_t kWholeFraction = 16;
constexpr int64_t kRowFraction = 32;

// Such an optimizer needs each row in one place.
bool IsRowwise(const ModelSpec& spec) {
  return std::ranges::any_of(HyperparametersOf(spec), [&](const auto& owner) {
    const auto found = owner.second.find("rowwise");
    return !spec.tables.contains(owner.first) && found != owner.second.end() && found->second != 0;
  });
}

Shape GridOf(Shape shape, int shards, bool keep_rows) {
  while (!keep_rows && shape.size() > 1 && shape.front() < kRowFraction * shards) {
    shape[1] *= shape[0];
    shape.erase(shape.begin());
  }
  return shape;
}

int64_t Boundary(int64_t total, int shard, int shards) {
  return total / shards * shard + std::min<int64_t>(total % shards, shard);
}

}  // namespace

int ShardOfId(int64_t id, int shards) {
  // The constant keeps this apart from the hashes behind initial values and the parts of an export.
  return static_cast<int>(Scramble(id ^ 0x5368617264734F66) % shards);
}

Shape Placement::Cut::ShapeOf(const Piece& piece) const {
  Shape result = grid;
  if (is_split()) result.front() = piece.end - piece.begin;
  return result;
}

std::optional<Tensor> Placement::Cut::Take(const Tensor& whole, const Piece& piece) const {
  if (!is_split() || whole.rank() == 0) return whole;
  if (whole.is_outline()) return std::nullopt;
  if (whole.shape() == shape) return whole.Reshape(grid).Rows(piece.begin, piece.end);
  if (grid == shape && whole.shape() == Shape{shape.front()}) {
    return whole.Rows(piece.begin, piece.end);
  }
  return std::nullopt;
}

std::optional<Tensor> Placement::Cut::Join(const std::vector<Tensor>& taken) const {
  if (taken.size() != pieces.size()) return std::nullopt;
  const Tensor& first = taken.front();
  if (!is_split() || first.rank() == 0) return first;
  const bool one_for_each_row = first.rank() == 1 && grid.size() > 1;
  Tensor whole = Tensor::Uninitialized(first.dtype(), one_for_each_row ? Shape{grid[0]} : shape);
  std::byte* out = whole.mutable_data();
  for (size_t i = 0; i < pieces.size(); ++i) {
    Shape expected = ShapeOf(pieces[i]);
    if (one_for_each_row) expected.resize(1);
    if (taken[i].dtype() != first.dtype() || taken[i].shape() != expected) return std::nullopt;
    out = std::copy_n(taken[i].data(), taken[i].byte_size(), out);
  }
  return whole;
}

Placement::Placement(const ModelSpec& spec, int shards) : shards_(shards) {
  double total = 0;
  for (const auto& [name, value] : spec.variables) total += static_cast<double>(value.byte_size());

  const bool keep_rows = IsRowwise(spec);
  std::vector<double> loads(shards);
  std::multimap<size_t, Cut*, std::greater<>> whole;  // By size, and then by name.
  for (const auto& [name, value] : spec.variables) {
    Cut& cut = cuts_[name] = {value.shape(), value.shape()};
    const auto bytes = static_cast<double>(value.byte_size());
    const bool is_large = bytes > 0 && bytes * kWholeFraction * shards >= total;
    Shape grid = is_large ? GridOf(cut.shape, shards, keep_rows) : Shape();
    if (shards == 1 || grid.empty() || grid.front() < 2) {
      whole.emplace(value.byte_size(), &cut);
      continue;
    }
    const int64_t rows = grid.front();
    cut.grid = std::move(grid);
    for (int shard = 0; shard < std::min<int64_t>(shards, rows); ++shard) {
      const Piece piece = {shard, Boundary(rows, shard, shards), Boundary(rows, shard + 1, shards)};
      cut.pieces.push_back(piece);
      const size_t piece_bytes = value.byte_size() / rows * (piece.end - piece.begin);
      loads[shard] += static_cast<double>(piece_bytes);
    }
  }
  for (const auto& [bytes, cut] : whole) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += static_cast<double>(bytes);
    cut->pieces = {{static_cast<int>(lightest - loads.begin()), 0, 0}};
  }
}

ModelSpec Placement::ShareOf(const ModelSpec& spec, int shard) const {
  ModelSpec share = spec;
  share.exports.clear();
  for (const auto& [name, cut] : cuts_) {
    const auto piece = std::ranges::find(cut.pieces, shard, &Piece::shard);
    if (piece != cut.pieces.end()) {
      Tensor& value = share.variables.at(name);
      value = Tensor::Outline(value.dtype(), cut.ShapeOf(*piece));
      continue;
    }
    share.variables.erase(name);
    share.buffers.erase(name);
  }
  for (auto& [name, group] : share.groups) {
    std::erase_if(group.variables, [&](const std::string& member) {
      return !share.variables.contains(member) && !share.tables.contains(member);
    });
  }
  for (auto& [name, table] : share.tables) {
    if (!table.max_rows) continue;
    table.max_rows =
        Boundary(*table.max_rows, shard + 1, shards_) - Boundary(*table.max_rows, shard, shards_);
  }
  return share;
}

}  // namespace gradpool
