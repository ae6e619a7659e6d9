#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

namespace gradpool {

// A stable radix sort by the int64 member `index`, which skips the bits that all indices share.
template <typename Item>
void SortByIndex(std::vector<Item>& items) {
  constexpr size_t kFewItems = 64;
  if (std::ranges::is_sorted(items, {}, &Item::index)) return;
  if (items.size() <= kFewItems) {
    for (auto item = items.begin(); item != items.end(); ++item) {
      const auto place =
          std::ranges::upper_bound(items.begin(), item, item->index, {}, &Item::index);
      std::rotate(place, item, item + 1);
    }
    return;
  }

  const auto key = [](const Item& item) { return static_cast<uint64_t>(item.index ^ INT64_MIN); };
  uint64_t varying = 0;
  for (const Item& item : items) varying |= key(item) ^ key(items.front());
  // The fewest passes whose buckets are neither too many for the cache nor mostly empty.
  const int lowest = std::countr_zero(varying);
  const int bits = 64 - std::countl_zero(varying) - lowest;
  const int most_bits = items.size() < 4096 ? 8 : 11;
  const int passes = (bits + most_bits - 1) / most_bits;
  const int digit_bits = (bits + passes - 1) / passes;
  const uint64_t mask = (uint64_t{1} << digit_bits) - 1;

  std::vector<Item> sorted(items.size());
  std::vector<size_t> next;
  for (int shift = lowest; shift < lowest + bits; shift += digit_bits) {
    if ((varying >> shift & mask) == 0) continue;
    next.assign(mask + 1, 0);
    for (const Item& item : items) ++next[key(item) >> shift & mask];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), size_t{0});
    for (const Item& item : items) sorted[next[key(item) >> shift & mask]++] = item;
    items.swap(sorted);
  }
}

}  // namespace gradpool
