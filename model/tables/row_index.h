// A hash index of row numbers that grows without long pauses.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "tensor/prefetch.h"

namespace gradpool {

using RowNumber = uint32_t;
inline constexpr RowNumber kNoRow = UINT32_MAX;

// Maps the hashes of ids to rows. It does not keep the ids, which the rows have.
//
// It is many small tables with linear probing, the *buckets*, each resized by itself. A hash's top
// bits choose the bucket, and its low half the place in it. Their capacities are staggered, so that
// they outgrow them one at a time: resizing is spread evenly over the insertions, and the memory
// follows the number of rows smoothly.
class RowIndex {
 public:
  static constexpr int kBucketBits = 8;
  static constexpr size_t kBuckets = 1 << kBucketBits;

  // About the most that it takes.
  static uint64_t BytesAt(size_t rows);
  static size_t BucketNumber(uint64_t hash) { return hash >> (64 - kBucketBits); }

  // The first row that may have this hash and that `matches`, or kNoRow.
  template <typename Matches>
  RowNumber Find(uint64_t hash, Matches matches) const {
    const Bucket& bucket = BucketOf(hash);
    if (bucket.entries.empty()) return kNoRow;
    for (size_t at = bucket.Home(hash);; at = bucket.Next(at)) {
      const Entry& entry = bucket.entries[at];
      if (entry.row == kNoRow) return kNoRow;
      if (entry.hash == static_cast<uint32_t>(hash) && matches(entry.row)) return entry.row;
    }
  }

  void Prefetch(uint64_t hash) const {
    const Bucket& bucket = BucketOf(hash);
    const size_t home = bucket.Home(hash);
    constexpr size_t kUsualProbes = 3;  // They may run on into the next cache line.
    const size_t last = std::min(home + kUsualProbes, bucket.entries.size());
    PrefetchLine(bucket.entries.data() + home);
    PrefetchLine(bucket.entries.data() + last);
  }

  std::vector<RowNumber> RowsInBucket(size_t number) const;

  void Insert(uint64_t hash, RowNumber row);
  // These two require that the row is there.
  void Erase(uint64_t hash, RowNumber row);
  void Renumber(uint64_t hash, RowNumber row, RowNumber new_number);

 private:
  struct Entry {
    uint32_t hash = 0;  // The low half, which is enough to move the entry without reading its row.
    RowNumber row = kNoRow;
  };

  struct Bucket {
    size_t Home(uint64_t hash) const { return (hash & UINT32_MAX) * entries.size() >> 32; }
    size_t Next(size_t at) const { return at + 1 == entries.size() ? 0 : at + 1; }
    size_t PositionOf(uint64_t hash, RowNumber row) const;
    void Place(Entry entry);

    std::span<Entry> entries;  // Never full.
    std::shared_ptr<std::byte> memory;
    uint32_t size = 0;
    int level = 0;  // Each level has a quarter more capacity.
  };

  const Bucket& BucketOf(uint64_t hash) const { return buckets_[BucketNumber(hash)]; }
  Bucket& BucketOf(uint64_t hash) { return buckets_[BucketNumber(hash)]; }
  void Resize(Bucket& bucket, int level);
  std::shared_ptr<std::byte> Allocate(size_t bytes);

  std::array<Bucket, kBuckets> buckets_;
  std::weak_ptr<std::byte> slab_;  // The latest.
  size_t slab_used_ = 0, slab_bytes_ = 0;
};

}  // namespace gradpool
