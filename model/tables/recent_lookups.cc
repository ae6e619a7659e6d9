#include "model/tables/recent_lookups.h"

#include <algorithm>
#include <utility>

namespace gradpool {
namespace {

// Each is a pass over a step's ids, and more would cost as much as they spare.
constexpr size_t kMostLookups = 8;

}  // namespace

uint64_t RecentLookups::BytesAt(uint64_t payload_bytes) {
  return std::min<uint64_t>(payload_bytes / 64, 16 << 20);
}

void RecentLookups::Remember(std::vector<int64_t> ids, std::vector<RowNumber> rows,
                             uint64_t payload_bytes) {
  size_t room = BytesAt(payload_bytes) / (sizeof(int64_t) + sizeof(RowNumber));
  if (ids.empty() || ids.size() > room || !std::ranges::is_sorted(ids)) return;
  lookups_.insert(lookups_.begin(), {std::move(ids), std::move(rows)});
  size_t kept = 0;
  while (kept < std::min(lookups_.size(), kMostLookups) && lookups_[kept].ids.size() <= room)
    room -= lookups_[kept++].ids.size();
  lookups_.resize(kept);
}

void RecentLookups::Lookup::Recall(std::span<const int64_t> wanted,
                                   std::span<RowNumber> found) const {
  // With no branch, for which list is ahead cannot be predicted.
  size_t at = std::ranges::lower_bound(ids, wanted.front()) - ids.begin();
  for (size_t i = 0; i < wanted.size() && at < ids.size();) {
    const int64_t own = ids[at], other = wanted[i];
    // kNoRow has every bit, and any two lookups that found an id's row agree on it.
    found[i] &= rows[at] | -static_cast<RowNumber>(own != other);
    at += own <= other ? 1 : 0;
    i += other <= own ? 1 : 0;
  }
}

std::vector<RowNumber> RecentLookups::FindAll(std::span<const int64_t> ids, const RowStore& store,
                                              Executor& executor) const {
  // One id tells well enough whether a lookup's gradients are among these.
  std::vector<const Lookup*> pushed;
  for (const Lookup& lookup : lookups_) {
    if (std::ranges::binary_search(ids, lookup.ids[lookup.ids.size() / 2]))
      pushed.push_back(&lookup);
  }
  if (pushed.empty()) return store.FindAll(ids, executor);

  std::vector<RowNumber> rows(ids.size(), kNoRow);
  executor.ParallelFor(ids.size(), RowStore::kIdsInTask, [&](size_t begin, size_t end) {
    const std::span<const int64_t> wanted = ids.subspan(begin, end - begin);
    const std::span<RowNumber> found = std::span(rows).subspan(begin, end - begin);
    for (const Lookup* lookup : pushed) {
      lookup->Recall(wanted, found);
      if (std::ranges::find(found, kNoRow) == found.end()) return;
    }
    std::vector<int64_t> others;
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (found[i] == kNoRow) others.push_back(wanted[i]);
    }
    const std::vector<RowNumber> their_rows = store.FindAll(others);
    auto next = their_rows.begin();
    for (RowNumber& row : found) {
      if (row == kNoRow) row = *next++;
    }
  });
  return rows;
}

}  // namespace gradpool
