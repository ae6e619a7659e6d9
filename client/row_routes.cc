#include "client/row_routes.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "spec/placement.h"
#include "spec/tables.h"

namespace gradpool::client {
namespace {

size_t RowBytes(const Tensor& rows) {
  return rows.shape().front() == 0 ? 0 : rows.byte_size() / rows.shape().front();
}

Tensor LikeRows(const Tensor& rows, size_t count) {
  Shape shape = rows.shape();
  shape.front() = static_cast<int64_t>(count);
  return Tensor::Uninitialized(rows.dtype(), std::move(shape));
}

bool HasRows(const Tensor& tensor, int64_t count) {
  return !tensor.is_outline() && tensor.rank() > 0 && tensor.shape().front() == count;
}

bool AreIds(const Tensor& tensor, const Shape& shape) {
  return !tensor.is_outline() && tensor.dtype() == DType::kInt64 && tensor.shape() == shape;
}

}  // namespace

Routes RouteIds(const Tensor& ids, int shards, int64_t stride) {
  Routes routes(shards);
  const auto values = ids.values<int64_t>();
  for (int64_t row = 0; row * stride < ids.size(); ++row) {
    routes[ShardOfId(values[row * stride], shards)].push_back(row);
  }
  return routes;
}

Tensor PickRows(const Tensor& rows, const std::vector<int64_t>& positions) {
  Tensor picked = LikeRows(rows, positions.size());
  const size_t bytes = RowBytes(rows);
  for (size_t i = 0; bytes > 0 && i < positions.size(); ++i) {
    std::memcpy(picked.mutable_data() + i * bytes, rows.data() + positions[i] * bytes, bytes);
  }
  return picked;
}

std::optional<Tensor> PlaceRows(const std::vector<Tensor>& picked, const Routes& routes) {
  size_t count = 0;
  for (size_t shard = 0; shard < routes.size(); ++shard) {
    const Tensor& rows = picked[shard];
    if (!HasRows(rows, std::ssize(routes[shard])) || rows.dtype() != picked[0].dtype() ||
        !std::equal(rows.shape().begin() + 1, rows.shape().end(), picked[0].shape().begin() + 1,
                    picked[0].shape().end())) {
      return std::nullopt;
    }
    count += routes[shard].size();
  }
  Tensor placed = LikeRows(picked[0], count);
  const size_t bytes = RowBytes(placed);
  for (size_t shard = 0; bytes > 0 && shard < routes.size(); ++shard) {
    for (size_t i = 0; i < routes[shard].size(); ++i) {
      std::memcpy(placed.mutable_data() + routes[shard][i] * bytes,
                  picked[shard].data() + i * bytes, bytes);
    }
  }
  return placed;
}

Routes MergeIds(const std::vector<Tensor>& ids, int64_t stride) {
  std::vector<std::pair<int64_t, size_t>> all;  // An id and its shard.
  for (size_t shard = 0; shard < ids.size(); ++shard) {
    const auto values = ids[shard].values<int64_t>();
    for (size_t at = 0; at < values.size(); at += stride) all.emplace_back(values[at], shard);
  }
  std::ranges::sort(all);
  Routes routes(ids.size());
  for (int64_t position = 0; position < std::ssize(all); ++position)
    routes[all[position].second].push_back(position);
  return routes;
}

std::optional<std::vector<TableRows>> SplitRows(const TableRows& rows, int shards) {
  const int64_t count = rows.ids.size();
  if (!AreIds(rows.ids, {count}) || !HasRows(rows.values, count)) return std::nullopt;
  const Routes routes = RouteIds(rows.ids, shards);
  std::vector<TableRows> shares(shards);
  for (int shard = 0; shard < shards; ++shard) {
    shares[shard] = {PickRows(rows.ids, routes[shard]), PickRows(rows.values, routes[shard])};
  }
  for (const auto& [name, state] : rows.state) {
    Routes own_routes;
    if (name == kSightingsName) {
      if (!AreIds(state, {state.size() / kSightingsWidth, kSightingsWidth})) return std::nullopt;
      own_routes = RouteIds(state, shards, kSightingsWidth);
    } else if (!IsTallyName(name) && !HasRows(state, count)) {
      return std::nullopt;
    }
    for (int shard = 0; shard < shards; ++shard) {
      shares[shard].state[name] =
          IsTallyName(name)
              ? state
              : PickRows(state, (name == kSightingsName ? own_routes : routes)[shard]);
    }
  }
  return shares;
}

std::optional<TableRows> JoinRows(const std::vector<TableRows>& shares) {
  const auto each = [&](auto pick) {
    std::vector<Tensor> tensors(shares.size());
    std::ranges::transform(shares, tensors.begin(), pick);
    return tensors;
  };
  const std::vector<Tensor> ids = each(&TableRows::ids);
  if (!std::ranges::all_of(ids, [](const Tensor& some) { return AreIds(some, {some.size()}); }))
    return std::nullopt;
  const Routes routes = MergeIds(ids);
  const std::optional<Tensor> values = PlaceRows(each(&TableRows::values), routes);
  if (!values) return std::nullopt;

  TableRows rows = {*PlaceRows(ids, routes), *values};
  for (const auto& entry : shares.front().state) {
    const std::string& name = entry.first;
    const auto is_there = [&](const TableRows& share) {
      return share.state.contains(name) &&
             (name != kSightingsName || share.state.at(name).dtype() == DType::kInt64);
    };
    if (!std::ranges::all_of(shares, is_there)) return std::nullopt;
    const std::vector<Tensor> states =
        each([&](const TableRows& share) { return share.state.at(name); });
    const std::optional<Tensor> state =
        IsTallyName(name)
            ? entry.second
            : PlaceRows(states,
                        name == kSightingsName ? MergeIds(states, kSightingsWidth) : routes);
    if (!state) return std::nullopt;
    rows.state[name] = *state;
  }
  return rows;
}

}  // namespace gradpool::client
