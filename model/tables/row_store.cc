#include "model/tables/row_store.h"

#include <array>
#include <bit>

#include "base/memory/buffer.h"

namespace gradpool {
namespace {

// A page is this, or up to twice as much.
constexpr size_t kPageBytes = size_t{64} << 10;
// Pages lie in runs that fill whole huge pages of the system's, or random access would miss the TLB
// at every row. A small table allocates single pages, and moves them into a run once they fill one.
// One of over this many runs allocates whole ones, each of which is then a small part of it.
constexpr size_t kRunsOfSinglePages = 16;

size_t RoundUp(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// The fewest huge pages of which little is left over.
size_t RunBytesFor(size_t page_bytes) {
  size_t bytes = RoundUp(page_bytes, kHugePageBytes);
  while (bytes % page_bytes > bytes / 64) bytes += kHugePageBytes;
  return bytes;
}

}  // namespace

RowStore::RowStore(size_t payload_bytes, size_t alignment)
    : header_bytes_(RoundUp(sizeof(int64_t) + sizeof(RowMarks), alignment)),
      row_bytes_(RoundUp(header_bytes_ + payload_bytes, std::max(alignment, alignof(RowMarks)))),
      page_shift_(std::bit_width((kPageBytes - 1) / row_bytes_)),
      run_bytes_(RunBytesFor(page_bytes())),
      pages_in_run_(run_bytes_ / page_bytes()) {}

size_t RowStore::PagesFor(size_t rows) const {
  const size_t pages = (rows + (size_t{1} << page_shift_) - 1) >> page_shift_;
  return pages <= kRunsOfSinglePages * pages_in_run_ ? pages : RoundUp(pages, pages_in_run_);
}

uint64_t RowStore::BytesAt(size_t rows) const {
  const size_t pages = PagesFor(rows);
  return sizeof *this + pages % pages_in_run_ * page_bytes() + pages / pages_in_run_ * run_bytes_ +
         RowIndex::BytesAt(rows) + (dates_.empty() ? 0 : rows * sizeof(uint32_t));
}

RowNumber RowStore::Find(int64_t id, uint64_t hash) const {
  return index_.Find(hash, [&](RowNumber row) { return this->id(row) == id; });
}

std::vector<RowNumber> RowStore::FindAll(std::span<const int64_t> ids, Executor& executor) const {
  std::vector<RowNumber> rows(ids.size());
  executor.ParallelFor(ids.size(), kIdsInTask, [&](size_t begin, size_t end) {
    FindEach(ids.subspan(begin, end - begin), std::span(rows).subspan(begin), 0, [](size_t) {});
  });
  return rows;
}

size_t RowStore::CountAbsent(std::vector<int64_t> ids) const {
  std::ranges::sort(ids);
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  MutexLock lock(mu_);
  return std::ranges::count(FindAll(ids), kNoRow);
}

void RowStore::AddPages() {
  const size_t pages = PagesFor(size_ + 1);
  if (pages % pages_in_run_ != 0) return pages_.push_back(AllocateBuffer(page_bytes()));
  const std::shared_ptr<std::byte> run = AllocateBuffer(run_bytes_);
  pages_.resize(pages);
  for (size_t i = 0; i < pages_in_run_; ++i) {
    std::shared_ptr<std::byte>& page = pages_[pages - pages_in_run_ + i];
    if (page) std::memcpy(run.get() + i * page_bytes(), page.get(), page_bytes());
    page = {run, run.get() + i * page_bytes()};
  }
}

RowNumber RowStore::Append(int64_t id, uint64_t hash) {
  if (size_ == pages_.size() << page_shift_) AddPages();
  const auto row = static_cast<RowNumber>(size_++);
  std::memcpy(Address(row), &id, sizeof id);
  index_.Insert(hash, row);
  return row;
}

void RowStore::InsertAll(std::span<const int64_t> ids, std::span<const size_t> positions,
                         std::span<RowNumber> rows) {
  if (positions.empty()) return;
  constexpr size_t kBatch = 64;
  std::array<uint64_t, kBatch> hashes;
  MutexLock lock(mu_);
  for (size_t first = 0; first < positions.size(); first += kBatch) {
    const auto batch = positions.subspan(first, std::min(kBatch, positions.size() - first));
    for (size_t i = 0; i < batch.size(); ++i) index_.Prefetch(hashes[i] = HashOf(ids[batch[i]]));
    for (size_t i = 0; i < batch.size(); ++i) {
      RowNumber& row = rows[batch[i]] = Find(ids[batch[i]], hashes[i]);
      if (row == kNoRow && size_ < kMaxRows) row = Append(ids[batch[i]], hashes[i]);
    }
  }
}

void RowStore::Erase(RowNumber row) {
  MutexLock lock(mu_);
  index_.Erase(HashOf(id(row)), row);
  if (const auto last = static_cast<RowNumber>(--size_); last != row) {
    std::memcpy(Address(row), Address(last), row_bytes_);
    index_.Renumber(HashOf(id(row)), last, row);
    if (row < dates_.size()) dates_[row] = date(last);
  }
  if (dates_.size() > size_) dates_.pop_back();
  pages_.resize(PagesFor(size_));
}

}  // namespace gradpool
