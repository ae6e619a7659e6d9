#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

namespace gradpool {

// A stable radix sort by the int64 member `index`. It sorts by the highest bits in which the
// indices differ, and then each run that agrees in those. Hashed ids are thus as quick as small
// ones.
template <typename Item>
void SortByIndex(std::span<Item> items) {
  constexpr size_t kFewItems = 24;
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
  // Two digits, whose buckets are neither too many for the cache nor mostly empty.
  constexpr int kMostDigitBits = 11;
  const int end = std::bit_width(varying);
  const int digit_bits =
      std::min<int>({(end - std::countr_zero(varying) + 1) / 2,
                     static_cast<int>(std::bit_width(items.size())), kMostDigitBits});
  const int shift = std::max(end - 2 * digit_bits, 0);
  const size_t buckets = size_t{1} << digit_bits;
  const auto low = [&](const Item& item) { return key(item) >> shift & (buckets - 1); };
  const auto high = [&](const Item& item) {
    return key(item) >> (shift + digit_bits) & (buckets - 1);
  };

  std::vector<size_t> counts(2 * buckets);
  const std::span<size_t> next_low(counts.data(), buckets), next_high(&counts[buckets], buckets);
  for (const Item& item : items) {
    ++next_low[low(item)];
    ++next_high[high(item)];
  }
  for (const std::span<size_t> next : {next_low, next_high})
    std::exclusive_scan(next.begin(), next.end(), next.begin(), size_t{0});
  const auto by_low = std::make_unique_for_overwrite<Item[]>(items.size());
  for (const Item& item : items) by_low[next_low[low(item)]++] = item;
  for (const Item& item : std::span(by_low.get(), items.size()))
    items[next_high[high(item)]++] = item;

  if (shift <= std::countr_zero(varying)) return;
  // Only within a run can an item still be out of order.
  for (size_t i = 1; i < items.size(); ++i) {
    if (items[i - 1].index <= items[i].index) continue;
    const auto is_in_run = [&](size_t at) {
      return key(items[at]) >> shift == key(items[i]) >> shift;
    };
    size_t first = i - 1, last = i + 1;
    while (first > 0 && is_in_run(first - 1)) --first;
    while (last < items.size() && is_in_run(last)) ++last;
    SortByIndex(items.subspan(first, last - first));
    i = last;
  }
}

}  // namespace gradpool
