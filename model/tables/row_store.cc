#include "model/tables/row_store.h"

#include <array>
#include <bit>

#include "base/buffer.h"

namespace gradpool {
namespace {

// A page is this, or up to twice as much.
constexpr size_t kPageBytes = size_t{64} << 10;
// Once there are many pages, they are allocated in runs that are large enough for the system's huge
// pages. Random access to a large table would otherwise miss the TLB at every row.
constexpr size_t kSinglePages = 512;
constexpr size_t kPagesInRun = 64;

size_t RoundUp(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace

RowStore::RowStore(size_t payload_bytes, size_t alignment, bool ordered)
    : ordered_(ordered),
      header_bytes_(RoundUp(sizeof(int64_t) + (ordered ? sizeof(Use) : 0), alignment)),
      row_bytes_(RoundUp(header_bytes_ + payload_bytes, std::max(alignment, alignof(Use)))),
      page_shift_(std::bit_width((kPageBytes - 1) / row_bytes_)) {}

size_t RowStore::PagesFor(size_t rows) const {
  const size_t pages = (rows + (size_t{1} << page_shift_) - 1) >> page_shift_;
  return pages <= kSinglePages ? pages : RoundUp(pages, kPagesInRun);
}

uint64_t RowStore::BytesAt(size_t rows) const {
  return sizeof *this + (PagesFor(rows) << page_shift_) * row_bytes_ +
         rows * RowIndex::kBytesPerRow;
}

RowNumber RowStore::Find(int64_t id) const {
  return index_.Find(hash_(id), [&](RowNumber row) { return this->id(row) == id; });
}

std::vector<RowNumber> RowStore::FindAll(std::span<const int64_t> ids) const {
  // Three stages, each this many ids behind the last: the index entry is fetched, then the row that
  // it points to, and then the row's id is compared.
  constexpr size_t kLag = 16;
  std::vector<RowNumber> rows(ids.size());
  std::array<uint64_t, 2 * kLag> hashes;
  for (size_t i = 0; i < ids.size() + 2 * kLag; ++i) {
    if (i < ids.size()) index_.Prefetch(hashes[i % hashes.size()] = hash_(ids[i]));
    if (const size_t at = i - kLag; at < ids.size()) {
      rows[at] = index_.Find(hashes[at % hashes.size()], [](RowNumber) { return true; });
      if (rows[at] != kNoRow) __builtin_prefetch(Address(rows[at]));
    }
    if (const size_t at = i - 2 * kLag; at < ids.size()) {
      if (rows[at] != kNoRow && id(rows[at]) != ids[at]) rows[at] = Find(ids[at]);
    }
  }
  return rows;
}

RowNumber RowStore::Insert(int64_t id, uint32_t now) {
  if (const size_t missing = PagesFor(size_ + 1); missing > pages_.size()) {
    const size_t page_bytes = row_bytes_ << page_shift_;
    const size_t count = missing - pages_.size();
    const std::shared_ptr<std::byte> run = AllocateBuffer(count * page_bytes);
    for (size_t i = 0; i < count; ++i) pages_.emplace_back(run, run.get() + i * page_bytes);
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
      if (coming.older != kNoRow) __builtin_prefetch(&UseOf(coming.older));
      if (coming.newer != kNoRow) __builtin_prefetch(&UseOf(coming.newer));
    }
    if (rows[i] == kNoRow) continue;
    Unlink(rows[i]);
    LinkAsNewest(rows[i], now);
  }
}

void RowStore::EraseOldest() {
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
