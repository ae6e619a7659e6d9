#include "model/tables/row_store.h"

#include <array>
#include <bit>

#include "base/memory/buffer.h"

namespace gradpool {
namespace {

// A page is this, or up to twice as much.
constexpr size_t kPageBytes = size_t{64} << 10;
// Once there are many pages, they are allocated in runs that fill whole huge pages of the system's.
// Random access to a large table would otherwise miss the TLB at every row.
constexpr size_t kRunUnit = size_t{8} << 20;
constexpr size_t kFewestPagesInRun = 16;
// Runs begin when one is a small part of the table.
constexpr size_t kRunsOfSinglePages = 8;

size_t RoundUp(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace

RowStore::RowStore(size_t payload_bytes, size_t alignment, bool ordered)
    : ordered_(ordered),
      header_bytes_(RoundUp(sizeof(int64_t) + (ordered ? sizeof(Use) : 0), alignment)),
      row_bytes_(RoundUp(header_bytes_ + payload_bytes, std::max(alignment, alignof(Use)))),
      page_shift_(std::bit_width((kPageBytes - 1) / row_bytes_)),
      run_bytes_(RoundUp(kFewestPagesInRun * page_bytes(), kRunUnit)),
      pages_in_run_(run_bytes_ / page_bytes()) {}

size_t RowStore::PagesFor(size_t rows) const {
  const size_t pages = (rows + (size_t{1} << page_shift_) - 1) >> page_shift_;
  return pages <= kRunsOfSinglePages * pages_in_run_ ? pages : RoundUp(pages, pages_in_run_);
}

uint64_t RowStore::BytesAt(size_t rows) const {
  const size_t pages = PagesFor(rows);
  const size_t single = std::min(pages, kRunsOfSinglePages * pages_in_run_);
  return sizeof *this + single * page_bytes() + (pages - single) / pages_in_run_ * run_bytes_ +
         rows * RowIndex::kBytesPerRow;
}

RowNumber RowStore::Find(int64_t id) const {
  return index_.Find(hash_(id), [&](RowNumber row) { return this->id(row) == id; });
}

std::vector<RowNumber> RowStore::FindAll(std::span<const int64_t> ids, Executor& executor) const {
  constexpr size_t kIdsInTask = 2048;
  std::vector<RowNumber> rows(ids.size());
  executor.ParallelFor(ids.size(), kIdsInTask, [&](size_t begin, size_t end) {
    FindInBatches(ids.subspan(begin, end - begin), std::span(rows).subspan(begin));
  });
  return rows;
}

void RowStore::FindInBatches(std::span<const int64_t> ids, std::span<RowNumber> rows) const {
  // Each stage is a loop of its own. The processor overlaps the page walks of prefetches only if no
  // mispredicted branch comes between them.
  constexpr size_t kBatch = 128;
  std::array<uint64_t, kBatch> hashes;
  for (size_t first = 0; first < ids.size(); first += kBatch) {
    const size_t count = std::min(kBatch, ids.size() - first);
    const std::span<const int64_t> wanted = ids.subspan(first, count);
    const std::span<RowNumber> found = rows.subspan(first, count);
    for (size_t i = 0; i < count; ++i) hashes[i] = hash_(wanted[i]);
    for (size_t i = 0; i < count; ++i) index_.Prefetch(hashes[i]);
    for (size_t i = 0; i < count; ++i) {
      found[i] = index_.Find(hashes[i], [](RowNumber) { return true; });
    }
    for (const RowNumber row : found) {
      if (row != kNoRow) PrefetchLine(Address(row));
    }
    for (size_t i = 0; i < count; ++i) {
      if (found[i] != kNoRow && id(found[i]) != wanted[i]) found[i] = Find(wanted[i]);
    }
  }
}

size_t RowStore::CountAbsent(std::vector<int64_t> ids) const {
  std::ranges::sort(ids);
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  MutexLock lock(mu_);
  return std::ranges::count(FindAll(ids), kNoRow);
}

RowNumber RowStore::Insert(int64_t id, uint32_t now) {
  MutexLock lock(mu_);
  if (size_ == pages_.size() << page_shift_) {
    const size_t count = PagesFor(size_ + 1) - pages_.size();
    const std::shared_ptr<std::byte> run = AllocateBuffer(count == 1 ? page_bytes() : run_bytes_);
    for (size_t i = 0; i < count; ++i) pages_.emplace_back(run, run.get() + i * page_bytes());
  }
  const auto row = static_cast<RowNumber>(size_++);
  std::memcpy(Address(row), &id, sizeof id);
  index_.Insert(hash_(id), row);
  if (ordered_) LinkAsNewest(row, now);
  return row;
}

RowNumber& RowStore::LinkFromOlder(const Use& use) {
  return use.older == kNoRow ? oldest_ : UseOf(use.older).newer;
}

RowNumber& RowStore::LinkFromNewer(const Use& use) {
  return use.newer == kNoRow ? newest_ : UseOf(use.newer).older;
}

void RowStore::Unlink(RowNumber row) {
  const Use use = UseOf(row);
  LinkFromOlder(use) = use.newer;
  LinkFromNewer(use) = use.older;
}

void RowStore::LinkAsNewest(RowNumber row, uint32_t now) {
  const Use use = UseOf(row) = {.older = newest_, .newer = kNoRow, .last_used = now};
  LinkFromOlder(use) = row;
  newest_ = row;
}

void RowStore::Touch(std::span<const RowNumber> rows, uint32_t now) {
  constexpr size_t kAhead = 8;
  if (!ordered_) return;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i + kAhead < rows.size() && rows[i + kAhead] != kNoRow) {
      const Use& coming = UseOf(rows[i + kAhead]);
      if (coming.older != kNoRow) PrefetchLine(&UseOf(coming.older));
      if (coming.newer != kNoRow) PrefetchLine(&UseOf(coming.newer));
    }
    if (rows[i] == kNoRow) continue;
    Unlink(rows[i]);
    LinkAsNewest(rows[i], now);
  }
}

void RowStore::EraseOldest() {
  MutexLock lock(mu_);
  const RowNumber row = oldest_;
  Unlink(row);
  index_.Erase(hash_(id(row)), row);
  if (const auto last = static_cast<RowNumber>(--size_); last != row) {
    std::memcpy(Address(row), Address(last), row_bytes_);
    index_.Renumber(hash_(id(row)), last, row);
    LinkFromOlder(UseOf(row)) = row;
    LinkFromNewer(UseOf(row)) = row;
  }
  pages_.resize(PagesFor(size_));
}

}  // namespace gradpool
