#include "tensor/radix_sort.h"

#include <functional>
#include <random>
#include <utility>

#include "base/scramble.h"
#include "gtest/gtest.h"

namespace gradpool {
namespace {

TEST(RadixSortTest, IsAStableSortOfIdsOfAnyKind) {
  struct Item {
    bool operator==(const Item&) const = default;
    int64_t index;
    size_t place;
  };
  std::mt19937_64 random(1);
  const std::function<uint64_t()> kinds[] = {
      [&] { return random() % 2; },
      [&] { return random() % 2 << 63; },
      [&] { return random() % 100'000; },
      [&] { return random() % 1000 - 500; },
      [&] { return random() % 999 << 20; },
      [&] { return Scramble(random() % 3000); },
      [&] { return random() % 3 << 60 | random() % 3 << 30 | random() % 50; },
      [&] { return uint64_t{1} << random() % 64; }};
  for (size_t kind = 0; kind < std::size(kinds); ++kind) {
    for (const size_t size : {0, 1, 24, 25, 300, 10'000}) {
      std::vector<Item> items(size);
      for (size_t i = 0; i < size; ++i) items[i] = {static_cast<int64_t>(kinds[kind]()), i};
      std::vector<Item> expected = items;
      std::ranges::sort(expected, {}, [](Item item) { return std::pair(item.index, item.place); });
      SortByIndex(std::span(items));
      EXPECT_TRUE(items == expected) << "kind " << kind << ", size " << size;
    }
  }
}

}  // namespace
}  // namespace gradpool
