#include "model/tables/row_index.h"

#include <cmath>
#include <utility>

namespace gradpool {
namespace {

constexpr double kSmallestShard = 8;
constexpr double kGrowth = 1.25;
// A shard that has just grown is 64% full, and one that has just shrunk 72%.
constexpr size_t kGrowAtPercent = 80;
constexpr size_t kShrinkAtPercent = 58;

}  // namespace

size_t RowIndex::Shard::PositionOf(uint64_t hash, RowNumber row) const {
  size_t at = Home(hash);
  while (entries[at].row != row) at = Next(at);
  return at;
}

void RowIndex::Shard::Place(Entry entry) { entries[PositionOf(entry.hash, kNoRow)] = entry; }

void RowIndex::Resize(Shard& shard, int level) {
  const double stagger = static_cast<double>(&shard - shards_.data()) / (1 << kShardBits);
  const auto capacity = static_cast<size_t>(kSmallestShard * std::pow(kGrowth, level + stagger));
  shard.level = level;
  for (const Entry& entry : std::exchange(shard.entries, std::vector<Entry>(capacity))) {
    if (entry.row != kNoRow) shard.Place(entry);
  }
}

void RowIndex::Insert(uint64_t hash, RowNumber row) {
  Shard& shard = ShardOf(hash);
  if (size_t{++shard.size} * 100 > shard.entries.size() * kGrowAtPercent) {
    Resize(shard, shard.entries.empty() ? 0 : shard.level + 1);
  }
  shard.Place({static_cast<uint32_t>(hash), row});
}

void RowIndex::Erase(uint64_t hash, RowNumber row) {
  Shard& shard = ShardOf(hash);
  const auto distance = [&](size_t from, size_t to) {
    return to >= from ? to - from : to + shard.entries.size() - from;
  };
  // Later entries move back into the hole, so that no probe ends early and no tombstones pile up.
  size_t hole = shard.PositionOf(hash, row);
  for (size_t at = shard.Next(hole); shard.entries[at].row != kNoRow; at = shard.Next(at)) {
    if (distance(shard.Home(shard.entries[at].hash), at) < distance(hole, at)) continue;
    shard.entries[hole] = shard.entries[at];
    hole = at;
  }
  shard.entries[hole] = {};
  if (size_t{--shard.size} * 100 < shard.entries.size() * kShrinkAtPercent && shard.level > 0) {
    Resize(shard, shard.level - 1);
  }
}

void RowIndex::Renumber(uint64_t hash, RowNumber row, RowNumber new_number) {
  Shard& shard = ShardOf(hash);
  shard.entries[shard.PositionOf(hash, row)].row = new_number;
}

}  // namespace gradpool
