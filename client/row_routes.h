// Rows of tables and of slices, to the shards that hold them and back.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "gradpool/results.h"

namespace gradpool::client {

// For each shard, the positions of the rows that are its own, in order.
using Routes = std::vector<std::vector<int64_t>>;

// Of int64 ids, taking every `stride`-th element as one.
Routes RouteIds(const Tensor& ids, int shards, int64_t stride = 1);

// A copy of the rows at these positions of the first axis.
Tensor PickRows(const Tensor& rows, const std::vector<int64_t>& positions);
// The inverse, given what was picked for each route. No value if they do not fit.
std::optional<Tensor> PlaceRows(const std::vector<Tensor>& picked, const Routes& routes);

// The routes that put each shard's sorted ids, as for RouteIds, into one order.
Routes MergeIds(const std::vector<Tensor>& ids, int64_t stride = 1);

// No value unless there are ids, and a row of values and of state for each.
std::optional<std::vector<TableRows>> SplitRows(const TableRows& rows, int shards);
// In the order of the ids. No value if the shares do not fit together.
std::optional<TableRows> JoinRows(const std::vector<TableRows>& shares);

}  // namespace gradpool::client
