#include "model/tables/row_index.h"

#include <cmath>
#include <utility>

#include "base/memory/buffer.h"

namespace gradpool {
namespace {

constexpr double kSmallestBucket = 8;
constexpr double kGrowth = 1.25;
// A bucket that has just grown is 64% full, and one that has just shrunk 72%.
constexpr size_t kGrowAtPercent = 80;
constexpr size_t kShrinkAtPercent = 58;
// Buckets of this size share *slabs* of huge pages, or every probe would miss the TLB.
constexpr size_t kSmallestInSlab = size_t{24} << 10;
constexpr size_t kFewestInSlab = 6;

}  // namespace

size_t RowIndex::Bucket::PositionOf(uint64_t hash, RowNumber row) const {
  size_t at = Home(hash);
  while (entries[at].row != row) at = Next(at);
  return at;
}

void RowIndex::Bucket::Place(Entry entry) { entries[PositionOf(entry.hash, kNoRow)] = entry; }

uint64_t RowIndex::BytesAt(size_t rows) {
  // About 11 are used while it grows, and up to this many while it shrinks.
  constexpr uint64_t kBytesPerRow = 13;
  const uint64_t bytes = rows * kBytesPerRow;
  return bytes + (bytes / kBuckets < kSmallestInSlab ? 0 : 2 * kHugePageBytes);
}

// Buckets outgrow their memory in the order in which they got it, so a slab is soon free as a
// whole.
std::shared_ptr<std::byte> RowIndex::Allocate(size_t bytes) {
  if (bytes < kSmallestInSlab) {
    const auto entries = std::make_shared_for_overwrite<Entry[]>(bytes / sizeof(Entry));
    return {entries, reinterpret_cast<std::byte*>(entries.get())};
  }
  std::shared_ptr<std::byte> slab = slab_.lock();
  if (slab == nullptr || slab_used_ + bytes > slab_bytes_) {
    slab_bytes_ = (kFewestInSlab * bytes / kHugePageBytes + 1) * kHugePageBytes;
    slab_ = slab = AllocateBuffer(slab_bytes_);
    slab_used_ = 0;
  }
  return {slab, slab.get() + std::exchange(slab_used_, slab_used_ + bytes)};
}

void RowIndex::Resize(Bucket& bucket, int level) {
  const double stagger = static_cast<double>(&bucket - buckets_.data()) / kBuckets;
  const auto capacity = static_cast<size_t>(kSmallestBucket * std::pow(kGrowth, level + stagger));
  Bucket resized = {
      .memory = Allocate(capacity * sizeof(Entry)), .size = bucket.size, .level = level};
  resized.entries = {reinterpret_cast<Entry*>(resized.memory.get()), capacity};
  std::ranges::fill(resized.entries, Entry());
  for (const Entry& entry : bucket.entries) {
    if (entry.row != kNoRow) resized.Place(entry);
  }
  bucket = std::move(resized);
}

std::vector<RowNumber> RowIndex::RowsInBucket(size_t number) const {
  std::vector<RowNumber> rows;
  rows.reserve(buckets_[number].size);
  for (const Entry& entry : buckets_[number].entries) {
    if (entry.row != kNoRow) rows.push_back(entry.row);
  }
  return rows;
}

void RowIndex::Insert(uint64_t hash, RowNumber row) {
  Bucket& bucket = BucketOf(hash);
  if (size_t{++bucket.size} * 100 > bucket.entries.size() * kGrowAtPercent) {
    Resize(bucket, bucket.entries.empty() ? 0 : bucket.level + 1);
  }
  bucket.Place({static_cast<uint32_t>(hash), row});
}

void RowIndex::Erase(uint64_t hash, RowNumber row) {
  Bucket& bucket = BucketOf(hash);
  const auto distance = [&](size_t from, size_t to) {
    return to >= from ? to - from : to + bucket.entries.size() - from;
  };
  // Later entries move back into the hole, so that no probe ends early and no tombstones pile up.
  size_t hole = bucket.PositionOf(hash, row);
  for (size_t at = bucket.Next(hole); bucket.entries[at].row != kNoRow; at = bucket.Next(at)) {
    if (distance(bucket.Home(bucket.entries[at].hash), at) < distance(hole, at)) continue;
    bucket.entries[hole] = bucket.entries[at];
    hole = at;
  }
  bucket.entries[hole] = {};
  if (size_t{--bucket.size} * 100 < bucket.entries.size() * kShrinkAtPercent && bucket.level > 0) {
    Resize(bucket, bucket.level - 1);
  }
}

void RowIndex::Renumber(uint64_t hash, RowNumber row, RowNumber new_number) {
  Bucket& bucket = BucketOf(hash);
  bucket.entries[bucket.PositionOf(hash, row)].row = new_number;
}

}  // namespace gradpool
