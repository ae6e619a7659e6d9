#include "spec/dataset.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <set>

#include "spec/spans.h"

namespace gradpool {
namespace {

std::vector<int64_t> OrderOf(const Dataset& dataset, int64_t epoch) {
  std::vector<int64_t> order(dataset.size);
  for (int64_t place = 0; place < dataset.size; ++place)
    order[place] = EpochOrder(dataset, epoch)[place];
  return order;
}

TEST(EpochOrderTest, HasEverySampleOnce) {
  for (const int64_t size : {1, 2, 3, 63, 64, 65, 1000, 4097}) {
    std::vector<int64_t> order = OrderOf({.size = size}, 3);
    std::ranges::sort(order);
    EXPECT_EQ(order, OrderOf({.size = size, .shuffle = false}, 3)) << size;
    EXPECT_EQ(order.back(), size - 1);
  }
}

TEST(EpochOrderTest, PutsEachSampleInEachPlaceAboutAsOften) {
  constexpr int64_t kSize = 10;
  constexpr int64_t kEpochs = 10'000;
  std::vector<int64_t> counts(kSize * kSize);
  for (int64_t epoch = 0; epoch < kEpochs; ++epoch) {
    const std::vector<int64_t> order = OrderOf({.size = kSize}, epoch);
    for (int64_t place = 0; place < kSize; ++place) ++counts[place * kSize + order[place]];
  }
  // Four standard deviations.
  EXPECT_THAT(counts, testing::Each(testing::AllOf(testing::Gt(880), testing::Lt(1120))));
  EXPECT_NE(OrderOf({.size = 100, .seed = 1}, 0), OrderOf({.size = 100}, 1));
}

TEST(IntervalSetTest, AgreesWithASetOfNumbers) {
  std::mt19937 random(1);
  IntervalSet set;
  std::set<int64_t> numbers;
  for (int round = 0; round < 2000; ++round) {
    const auto begin = static_cast<int64_t>(random() % 60);
    const Interval interval = {begin, begin + static_cast<int64_t>(random() % 8)};
    const bool adds = random() % 2 == 0;
    adds ? set.Add(interval) : set.Remove(interval);
    for (int64_t n = interval.begin; n < interval.end; ++n) {
      adds ? void(numbers.insert(n)) : void(numbers.erase(n));
    }
    ASSERT_EQ(set.size(), numbers.size());
    for (int64_t n = 0; n < 70; ++n) ASSERT_EQ(set.Contains(n), numbers.contains(n));
    for (const Interval& part : set.intervals()) ASSERT_FALSE(numbers.contains(part.end));
  }
}

}  // namespace
}  // namespace gradpool
