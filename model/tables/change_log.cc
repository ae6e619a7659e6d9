#include "model/tables/change_log.h"

#include <algorithm>

namespace gradpool {

uint64_t ChangeLog::byte_size() const {
  return (runs_.size() + stretches_.size()) * sizeof(uint32_t) +
         (std::max(removals_.size(), kFewestRemovalsKept) - kFewestRemovalsKept) * sizeof(Removal);
}

void ChangeLog::Resize(size_t rows) {
  runs_.resize((rows + kRowsInRun - 1) / kRowsInRun);
  stretches_.resize((rows + kRowsInStretch - 1) / kRowsInStretch);
}

void ChangeLog::NoteRemoval(int64_t id, size_t rows) {
  Resize(rows);
  removals_.push_back({edition_, id});
  while (removals_.size() > std::max(kFewestRemovalsKept, rows / 4)) {
    floor_ = removals_.front().edition;
    removals_.pop_front();
  }
}

bool ChangeLog::Knows(uint64_t since) const {
  return floor_ <= since && since <= edition_ && edition_ - since <= UINT32_MAX;
}

std::vector<int64_t> ChangeLog::RemovedSince(uint64_t since) const {
  const auto first = std::ranges::upper_bound(removals_, since, {}, &Removal::edition);
  std::vector<int64_t> ids(removals_.end() - first);
  std::ranges::transform(first, removals_.end(), ids.begin(), &Removal::id);
  return ids;
}

size_t ChangeLog::FindWritten(uint64_t since, const RowStore& store, size_t below, size_t most,
                              std::vector<RowNumber>& found) const {
  // After 2^32 editions an old row may pass for a new one, which only sends it once more.
  const auto is_new = [&](uint32_t edition) {
    return static_cast<uint32_t>(edition_ - edition) < edition_ - since;
  };
  below = std::min(below, store.size());
  while (below > 0 && found.size() < most) {
    const size_t stretch = (below - 1) / kRowsInStretch;
    const size_t begin = stretch * kRowsInStretch;
    // The rows to look at are listed first, so that their cache misses overlap.
    std::vector<RowNumber> suspects;
    for (size_t row = begin; is_new(stretches_[stretch]) && row < below; row += kRowsInRun) {
      if (!is_new(runs_[row / kRowsInRun])) continue;
      for (size_t one = row; one < std::min(row + kRowsInRun, below); ++one)
        suspects.push_back(one);
    }
    std::ranges::reverse(suspects);
    for (size_t i = 0; i < suspects.size(); ++i) {
      store.PrefetchAhead(suspects, i, 0);
      if (!is_new(store.marks(suspects[i]).edition)) continue;
      if (found.size() == most) return suspects[i] + size_t{1};
      found.push_back(suspects[i]);
    }
    below = begin;
  }
  return below;
}

}  // namespace gradpool
