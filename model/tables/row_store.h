// Rows of bytes by id.
#pragma once

#include <algorithm>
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

// The rows are numbered 0 to size() - 1 and lie in pages, so growth copies none of them. Erasing
// one moves the last into its place. A row is its id, then if the store is ordered its place in the
// order of use, and then its payload.
//
// Const methods may run on several threads at once.
class RowStore {
 public:
  static constexpr size_t kMaxRows = kNoRow;

  // The payload is aligned to `alignment`, which is 2, 4 or 8.
  RowStore(size_t payload_bytes, size_t alignment, bool ordered);

  size_t size() const { return size_; }
  // The memory that it has at this many rows.
  uint64_t BytesAt(size_t rows) const;

  // kNoRow for an id that has none. FindAll overlaps the cache misses of many ids.
  RowNumber Find(int64_t id) const;
  std::vector<RowNumber> FindAll(std::span<const int64_t> ids,
                                 Executor& executor = InlineExecutor()) const;

  // How many different ones of these have no row. Any thread, even while the store changes.
  size_t CountAbsent(std::vector<int64_t> ids) const;

  // Adds a row for a new id, as the newest. Its payload is not initialised.
  RowNumber Insert(int64_t id, uint32_t now);

  int64_t id(RowNumber row) const {
    int64_t id = 0;
    std::memcpy(&id, Address(row), sizeof id);
    return id;
  }
  std::byte* payload(RowNumber row) const { return Address(row) + header_bytes_; }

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

  bool ordered() const { return ordered_; }
  // Makes these rows the newest, in turn. Ignores kNoRow, and does nothing unless ordered.
  void Touch(std::span<const RowNumber> rows, uint32_t now);

  // The rest require that the store is ordered. The list ends with kNoRow.
  RowNumber oldest() const { return oldest_; }
  RowNumber OlderThan(RowNumber row) const { return UseOf(row).older; }
  RowNumber NewerThan(RowNumber row) const { return UseOf(row).newer; }
  uint32_t last_used(RowNumber row) const { return UseOf(row).last_used; }
  void set_last_used(RowNumber row, uint32_t now) { UseOf(row).last_used = now; }
  void EraseOldest();

 private:
  struct Use {
    RowNumber older, newer;
    uint32_t last_used;
  };

  std::byte* Address(RowNumber row) const {
    return pages_[row >> page_shift_].get() + (row & ((1U << page_shift_) - 1)) * row_bytes_;
  }
  Use& UseOf(RowNumber row) const {
    return *reinterpret_cast<Use*>(Address(row) + sizeof(int64_t));
  }
  void FindInBatches(std::span<const int64_t> ids, std::span<RowNumber> rows) const;
  RowNumber& LinkFromOlder(const Use& use);
  RowNumber& LinkFromNewer(const Use& use);
  void Unlink(RowNumber row);
  void LinkAsNewest(RowNumber row, uint32_t now);
  size_t page_bytes() const { return row_bytes_ << page_shift_; }
  size_t PagesFor(size_t rows) const;

  const bool ordered_;
  const size_t header_bytes_;
  const size_t row_bytes_;
  const int page_shift_;  // A page has 2 ^ page_shift_ rows.
  const size_t run_bytes_;
  const size_t pages_in_run_;
  const IdHash hash_;

  mutable Mutex mu_;  // Innermost. Held while rows come or go, for the sake of CountAbsent.
  std::vector<std::shared_ptr<std::byte>> pages_;
  size_t size_ = 0;
  RowIndex index_;
  RowNumber oldest_ = kNoRow;
  RowNumber newest_ = kNoRow;
};

}  // namespace gradpool
