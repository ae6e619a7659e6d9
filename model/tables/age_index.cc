#include "model/tables/age_index.h"

#include <algorithm>
#include <span>

namespace gradpool {
namespace {

bool IsWithin(LastUse use, const std::optional<LastUse>& fence) {
  return !fence || !(*fence < use);
}

}  // namespace

uint64_t AgeIndex::byte_size() const {
  uint64_t nodes = 0;
  for (const std::vector<LastUse>& level : bounds_) nodes += level.size();
  return nodes * sizeof(LastUse);
}

void AgeIndex::Note(RowNumber row, LastUse use) {
  size_t node = row;
  for (std::vector<LastUse>& level : bounds_) {
    node /= kFanOut;
    if (node == level.size()) {
      level.push_back(use);
    } else if (use < level[node]) {
      level[node] = use;
    } else {
      return;
    }
  }
}

void AgeIndex::Truncate(size_t rows) {
  for (std::vector<LastUse>& level : bounds_) {
    rows = (rows + kFanOut - 1) / kFanOut;
    if (rows == level.size()) return;
    level.resize(rows);
    if (rows < level.capacity() / 4) level.shrink_to_fit();
  }
}

bool AgeIndex::Descend(size_t width, std::optional<LastUse>& fence, Nodes& nodes) const {
  bool is_narrowed = false;
  nodes.back() = {0};
  for (size_t level = kLevels - 1; level-- > 0;) {
    const std::vector<LastUse>& bounds = bounds_[level];
    std::vector<size_t>& chosen = nodes[level];
    for (const size_t parent : nodes[level + 1]) {
      const size_t end = std::min((parent + 1) * kFanOut, bounds.size());
      for (size_t node = parent * kFanOut; node < end; ++node) {
        if (IsWithin(bounds[node], fence)) chosen.push_back(node);
      }
    }
    if (chosen.size() <= width) continue;
    std::nth_element(chosen.begin(), chosen.begin() + static_cast<ptrdiff_t>(width), chosen.end(),
                     [&](size_t a, size_t b) { return bounds[a] < bounds[b]; });
    fence = bounds[chosen[width]];
    chosen.resize(width);
    is_narrowed = true;
  }
  return is_narrowed;
}

void AgeIndex::TightenAboveLeaves(const Nodes& nodes) {
  for (size_t level = 1; level < kLevels; ++level) {
    for (const size_t node : nodes[level]) {
      const auto rest = std::span(bounds_[level - 1]).subspan(node * kFanOut);
      bounds_[level][node] =
          std::ranges::min(rest.first(std::min(kFanOut, rest.size())), std::less());
    }
  }
}

std::vector<int64_t> AgeIndex::TakeOldest(size_t count, std::optional<LastUse> limit, size_t rows,
                                          LastUseOf use_of) {
  std::vector<LastUse> taken;
  bool has_more = rows > 0 && IsWithin(bounds_.back().front(), limit);
  for (size_t width = count; taken.empty() && has_more; width *= 2) {
    Nodes nodes;
    std::optional<LastUse> fence = limit;
    has_more = Descend(width, fence, nodes);

    // kFanOut for each leaf. A short leaf repeats its last row.
    std::vector<LastUse> uses;
    uses.reserve(nodes.front().size() * kFanOut);
    for (const size_t leaf : nodes.front()) {
      for (size_t row = leaf * kFanOut; row < (leaf + 1) * kFanOut; ++row) {
        uses.push_back(use_of(std::min(row, rows - 1)));
        if (row < rows && IsWithin(uses.back(), fence)) taken.push_back(uses.back());
      }
    }
    if (taken.size() > count) {
      std::nth_element(taken.begin(), taken.begin() + static_cast<ptrdiff_t>(count), taken.end());
      taken.resize(count);
    }

    std::optional<LastUse> youngest;
    if (!taken.empty()) youngest = std::ranges::max(taken, std::less());
    for (size_t i = 0; i < nodes.front().size(); ++i) {
      std::optional<LastUse> least;  // Of those that stay.
      for (const LastUse& use : std::span(uses).subspan(i * kFanOut, kFanOut)) {
        if ((!youngest || *youngest < use) && (!least || use < *least)) least = use;
      }
      bounds_.front()[nodes.front()[i]] = least.value_or(youngest.value_or(LastUse()));
    }
    TightenAboveLeaves(nodes);
  }
  std::vector<int64_t> ids(taken.size());
  std::ranges::transform(taken, ids.begin(), &LastUse::id);
  return ids;
}

}  // namespace gradpool
