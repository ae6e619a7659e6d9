// A hash index of row numbers that grows without long pauses.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "tensor/prefetch.h"

namespace gradpool {

using RowNumber = uint32_t;
inline constexpr RowNumber kNoRow = UINT32_MAX;

// Maps the hashes of ids to rows. It does not keep the ids, which the rows have.
//
// It is many small tables with linear probing, each resized by itself. Their capacities are
// staggered, so that they outgrow them one at a time: resizing is spread evenly over the
// insertions, and the memory follows the number of rows smoothly.
class RowIndex {
 public:
  // About 11 are used while it grows, and up to this many while it shrinks.
  static constexpr size_t kBytesPerRow = 13;

  // The first row that may have this hash and that `matches`, or kNoRow.
  template <typename Matches>
  RowNumber Find(uint64_t hash, Matches matches) const {
    const Shard& shard = ShardOf(hash);
    if (shard.entries.empty()) return kNoRow;
    for (size_t at = shard.Home(hash);; at = shard.Next(at)) {
      const Entry& entry = shard.entries[at];
      if (entry.row == kNoRow) return kNoRow;
      if (entry.hash == static_cast<uint32_t>(hash) && matches(entry.row)) return entry.row;
    }
  }

  void Prefetch(uint64_t hash) const {
    const Shard& shard = ShardOf(hash);
    const size_t home = shard.Home(hash);
    // A probe often runs on into the next cache line.
    const size_t next_line = std::min(home + kCacheLine / sizeof(Entry), shard.entries.size());
    PrefetchLine(shard.entries.data() + home);
    PrefetchLine(shard.entries.data() + next_line);
  }

  void Insert(uint64_t hash, RowNumber row);
  // These two require that the row is there.
  void Erase(uint64_t hash, RowNumber row);
  void Renumber(uint64_t hash, RowNumber row, RowNumber new_number);

 private:
  static constexpr int kShardBits = 8;

  struct Entry {
    uint32_t hash = 0;  // The low half, which is enough to move the entry without reading its row.
    RowNumber row = kNoRow;
  };

  struct Shard {
    size_t Home(uint64_t hash) const { return (hash & UINT32_MAX) * entries.size() >> 32; }
    size_t Next(size_t at) const { return at + 1 == entries.size() ? 0 : at + 1; }
    size_t PositionOf(uint64_t hash, RowNumber row) const;
    void Place(Entry entry);

    std::vector<Entry> entries;  // Never full.
    uint32_t size = 0;
    int level = 0;  // Each level has a quarter more capacity.
  };

  const Shard& ShardOf(uint64_t hash) const { return shards_[hash >> (64 - kShardBits)]; }
  Shard& ShardOf(uint64_t hash) { return shards_[hash >> (64 - kShardBits)]; }
  void Resize(Shard& shard, int level);

  std::array<Shard, 1 << kShardBits> shards_;
};

}  // namespace gradpool
