// Rows of bytes by id.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "base/threads/executor.h"
#include "base/threads/mutex.h"
#include "model/tables/id_hash.h"
#include "model/tables/row_index.h"
#include "tensor/prefetch.h"

namespace gradpool {

// When a row was last used and last written.
struct RowMarks {
  uint32_t step = 0;     // The low bits of the step of its last use.
  uint32_t place = 0;    // Among the uses of that step.
  uint32_t edition = 0;  // As ChangeLog counts them.
};

// The rows are numbered 0 to size() - 1 and lie in pages, so growth has no long pause. Erasing
// one moves the last into its place. A row is its id, its marks and its payload.
//
// Const methods may run on several threads at once.
class RowStore {
 public:
  static constexpr size_t kMaxRows = kNoRow;
  // Finding so many is worth waking a thread for.
  static constexpr size_t kIdsInTask = 2048;

  // The payload is aligned to `alignment`, which is 2, 4 or 8.
  RowStore(size_t payload_bytes, size_t alignment);

  size_t size() const { return size_; }
  // The memory that it has at this many rows.
  uint64_t BytesAt(size_t rows) const;

  // kNoRow for an id that has none. FindAll overlaps the cache misses of many ids.
  RowNumber Find(int64_t id) const { return Find(id, HashOf(id)); }
  std::vector<RowNumber> FindAll(std::span<const int64_t> ids,
                                 Executor& executor = InlineExecutor()) const;
  // As FindAll, into `rows`. Calls `use(i)` for each row that it finds, in order, and at a moment
  // when the first `bytes` of its payload are in the cache.
  template <typename Use>
  void FindEach(std::span<const int64_t> ids, std::span<RowNumber> rows, size_t bytes,
                Use use) const;

  // How many different ones of these have no row. Any thread, even while the store changes.
  size_t CountAbsent(std::vector<int64_t> ids) const;

  // Those whose id's FixedHash has this RowIndex::BucketNumber.
  std::vector<RowNumber> RowsInBucket(size_t number) const { return index_.RowsInBucket(number); }

  // Sets rows[i] to the row of ids[i], for each i of `positions`. Ids that have none get one at the
  // end, whose marks and payload are not initialised.
  void InsertAll(std::span<const int64_t> ids, std::span<const size_t> positions,
                 std::span<RowNumber> rows);
  void Erase(RowNumber row);

  int64_t id(RowNumber row) const {
    int64_t id = 0;
    std::memcpy(&id, Address(row), sizeof id);
    return id;
  }
  RowMarks& marks(RowNumber row) const {
    return *reinterpret_cast<RowMarks*>(Address(row) + sizeof(int64_t));
  }
  std::byte* payload(RowNumber row) const { return Address(row) + header_bytes_; }

  // The Unix time of a row's last use, or 0. Dates take memory only once they are set.
  uint32_t date(RowNumber row) const { return row < dates_.size() ? dates_[row] : 0; }
  void set_date(RowNumber row, uint32_t date) {
    if (row >= dates_.size()) dates_.resize(row + 1);
    dates_[row] = date;
  }
  void ForgetDates() { dates_ = std::vector<uint32_t>(); }

  // Starts to load a row, up to the first `bytes` of its payload. Ignores kNoRow.
  void Prefetch(RowNumber row, size_t bytes) const {
    // The hardware follows a longer row by itself.
    constexpr size_t kMostBytes = 16 * kCacheLine;
    if (row != kNoRow) PrefetchBytes(Address(row), std::min(header_bytes_ + bytes, kMostBytes));
  }
  // For a loop that is about to use rows[i]: now and then, starts to load some that come later, up
  // to the first `bytes` of their payloads. Ignores kNoRow.
  void PrefetchAhead(std::span<const RowNumber> rows, size_t i, size_t bytes) const {
    constexpr size_t kBurst = 16;
    if (i % kBurst != 0) return;
    const size_t end = std::min(i + 2 * kBurst, rows.size());
    for (size_t at = i == 0 ? 0 : i + kBurst; at < end; ++at) Prefetch(rows[at], bytes);
  }

 private:
  std::byte* Address(RowNumber row) const {
    return pages_[row >> page_shift_].get() + (row & ((1U << page_shift_) - 1)) * row_bytes_;
  }
  // The fixed hash chooses the bucket, so that an export finds its part without a scan. Ids that
  // are chosen to share a bucket still do not collide in it.
  uint64_t HashOf(int64_t id) const {
    return (FixedHash(id) & ~uint64_t{UINT32_MAX}) | (keyed_hash_(id) & UINT32_MAX);
  }
  RowNumber Find(int64_t id, uint64_t hash) const;
  void AddPages();
  RowNumber Append(int64_t id, uint64_t hash);
  size_t page_bytes() const { return row_bytes_ << page_shift_; }
  size_t PagesFor(size_t rows) const;

  const size_t header_bytes_;
  const size_t row_bytes_;
  const int page_shift_;  // A page has 2 ^ page_shift_ rows.
  const size_t run_bytes_;
  const size_t pages_in_run_;
  const IdHash keyed_hash_;

  mutable Mutex mu_;  // Innermost. Held while rows come or go, for the sake of CountAbsent.
  std::vector<std::shared_ptr<std::byte>> pages_;
  size_t size_ = 0;
  RowIndex index_;
  std::vector<uint32_t> dates_;
};

// An id waits for the index, then for its row's page, and then for the rest of its row. So each
// turn of the loop takes three bursts of ids through one stage each. The processor overlaps the
// page walks of prefetches only within a tight loop, and drops some of a long one.
template <typename Use>
void RowStore::FindEach(std::span<const int64_t> ids, std::span<RowNumber> rows, size_t bytes,
                        Use use) const {
  constexpr size_t kBurst = 8;
  std::array<uint64_t, 2 * kBurst> hashes = {};
  const auto hash_of = [&](size_t i) -> uint64_t& { return hashes[i % hashes.size()]; };
  for (size_t newest = 0; newest < ids.size() + 2 * kBurst; newest += kBurst) {
    const auto for_burst = [&](size_t turns_ago, auto body) {
      if (newest < turns_ago * kBurst) return;
      const size_t first = newest - turns_ago * kBurst;
      for (size_t i = first, end = std::min(first + kBurst, ids.size()); i < end; ++i) body(i);
    };
    for_burst(0, [&](size_t i) { hash_of(i) = HashOf(ids[i]); });
    for_burst(0, [&](size_t i) { index_.Prefetch(hash_of(i)); });
    for_burst(1,
              [&](size_t i) { rows[i] = index_.Find(hash_of(i), [](RowNumber) { return true; }); });
    for_burst(1, [&](size_t i) {
      if (rows[i] != kNoRow) PrefetchLine(Address(rows[i]));
    });
    for_burst(2, [&](size_t i) {
      if (bytes > 0 && i + kBurst < ids.size()) Prefetch(rows[i + kBurst], bytes);
      if (rows[i] != kNoRow && id(rows[i]) != ids[i]) rows[i] = Find(ids[i]);
      if (rows[i] != kNoRow) use(i);
    });
  }
}

}  // namespace gradpool
