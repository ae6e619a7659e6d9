// A table finds a step's rows from the lookups before it, and that changes no result.
#include <algorithm>
#include <map>
#include <random>

#include "tests/model/driven_table.h"

namespace gradpool::test {
namespace {

TEST(RecentLookupsTest, EachGradientReachesItsOwnRowWhateverCameAfterItsLookup) {
  constexpr int64_t kRange = 60'000;
  constexpr int64_t kDim = 64;  // A table of shorter rows would have no room to remember.
  Driven driven({.dim = kDim, .init = Table::Init::kZeros}, Sgd{.lr = 1});
  std::map<int64_t, double> expected;
  std::mt19937_64 random(1);
  const auto draw = [&](size_t count) {
    std::vector<int64_t> ids(count);
    for (int64_t& id : ids) id = static_cast<int64_t>(random() % kRange) - kRange / 2;
    std::ranges::sort(ids);
    return ids;
  };
  const auto look = [&](const std::vector<int64_t>& ids) {
    driven.Look(ids);
    for (const int64_t id : ids) expected.try_emplace(id);
  };
  look(draw(kRange));

  for (int64_t step = 0; step < 24; ++step) {
    // Some gradients come with no lookup, and some lookups with no gradient.
    std::vector<int64_t> pushed = draw(step % 2 * 100);
    for (int64_t worker = 0; worker <= step % 12; ++worker) {
      const std::vector<int64_t> ids = draw(step < 12 ? 3000 : 500);
      look(ids);
      if (worker != 2) pushed.insert(pushed.end(), ids.begin(), ids.end());
    }
    if (step % 3 == 0) {
      // This gives the newest rows the numbers of those that go.
      std::vector<int64_t> deleted = draw(1000);
      for (int64_t& id : deleted) id = id / 5 * 5;
      driven.table.Delete(deleted);
      for (const int64_t id : deleted) expected.erase(id);
    }
    std::erase_if(pushed, [](int64_t id) { return id % 5 == 0; });
    std::ranges::sort(pushed);
    pushed.erase(std::ranges::unique(pushed).begin(), pushed.end());
    Tensor gradient = Tensor::Zeros(DType::kFloat32, {std::ssize(pushed), kDim});
    for (size_t i = 0; i < pushed.size(); ++i)
      gradient.mutable_values<float>()[i * kDim] = static_cast<float>(pushed[i]);
    driven.Step(pushed, gradient);
    for (const int64_t id : pushed) expected[id] -= static_cast<double>(id);
  }

  const TableRows rows = driven.table.Export({}).rows;
  std::map<int64_t, double> got;
  for (int64_t i = 0; i < rows.ids.size(); ++i)
    got[rows.ids.values<int64_t>()[i]] = rows.values.values<float>()[i * kDim];
  EXPECT_TRUE(got == expected);
}

}  // namespace
}  // namespace gradpool::test
