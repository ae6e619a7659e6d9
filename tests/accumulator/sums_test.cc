#include <map>
#include <random>

#include "accumulator/dense.h"
#include "accumulator/sparse.h"
#include "base/threads/thread_pool.h"
#include "tests/support/matchers.h"

namespace gradpool::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

TEST(DenseSumTest, AdoptsAnExclusiveFirstGradient) {
  DenseKind::Sum sum = DenseKind({}, InlineExecutor()).NewSum();
  Tensor first = Floats({1, 2});
  const std::byte* memory = first.data();
  sum.Add(std::move(first), false);
  sum.Add(Floats({3, 6}), false);

  const Tensor mean = sum.Finish();

  EXPECT_EQ(mean.data(), memory);
  EXPECT_THAT(mean.ToDoubles(), ElementsAre(2, 4));
}

TEST(DenseSumTest, NeitherWritesToNorKeepsWhatOthersHold) {
  for (const bool closed : {false, true}) {
    DenseKind::Sum sum = DenseKind({}, InlineExecutor()).NewSum();
    const Tensor shared = Floats({1, 2});
    sum.Add(shared, closed);
    sum.Add(shared, closed);
    EXPECT_EQ(shared.IsExclusive(), !closed);
    sum.Add(Floats({7, 8}), closed);
    EXPECT_THAT(sum.Finish().ToDoubles(), ElementsAre(3, 4));
    EXPECT_THAT(shared.ToDoubles(), ElementsAre(1, 2));
  }
}

TEST(DenseSumTest, SumsHalfPrecisionInSingle) {
  for (const double value : {60000.0, 0x1p-24}) {
    DenseKind::Sum sum = DenseKind({.dtype = DType::kFloat16}, InlineExecutor()).NewSum();
    for (int i = 0; i < 4; ++i) sum.Add(Tensor::Full(DType::kFloat16, {5000}, value), i == 3);
    const Tensor mean = sum.Finish();
    EXPECT_EQ(mean.dtype(), DType::kFloat16);
    EXPECT_THAT(mean.ToDoubles(), Each(value));
  }
}

TEST(DenseSumTest, BitsDependOnNeitherThreadsNorDeferral) {
  std::mt19937 random(1);
  std::vector<std::vector<float>> terms(3, std::vector<float>(200'003));
  for (auto& term : terms) {
    for (float& value : term) value = std::uniform_real_distribution<float>(-1, 1)(random);
  }
  std::vector<double> expected(terms[0].size());
  for (size_t i = 0; i < expected.size(); ++i) {
    expected[i] = (terms[0][i] + terms[1][i] + terms[2][i]) / 3;
  }
  ThreadPool pool(3);
  for (Executor* executor : {&InlineExecutor(), static_cast<Executor*>(&pool)}) {
    for (const bool closed : {false, true}) {
      DenseKind::Sum sum = DenseKind({}, *executor).NewSum();
      for (const auto& term : terms) sum.Add(Floats(term), closed);
      EXPECT_TRUE(sum.Finish().ToDoubles() == expected);
    }
  }
}

TEST(DenseKindTest, SaysWhatCameAndWhatWasExpected) {
  const DenseKind kind({.shape = {kUnknownDim, 3}}, InlineExecutor());
  EXPECT_TRUE(Fails(kind.CheckType(Ids({1})), kInvalid, {"int64", "float32"}));
  EXPECT_TRUE(Fails(kind.Validate(Floats({1})), kInvalid, {"[1]", "[?, 3]"}));
  EXPECT_EQ(Must(kind.Validate(Tensor::Outline(DType::kFloat32, {9, 3}))), (Shape{9, 3}));
}

TEST(SparseSumTest, DividesEachRowByTheGradientsThatNamedIt) {
  SparseKind::Sum sum = SparseKind({.shape = {9}}, InlineExecutor()).NewSum();
  sum.Add({Ids({1, 0, 1}), Floats({1, 2, 1})}, false);
  sum.Add({Ids({}), Floats({})}, false);
  sum.Add({Ids({2, 0}), Floats({6, 4})}, true);

  const IndexedSlices mean = sum.Finish();

  EXPECT_THAT(mean.indices.ToDoubles(), ElementsAre(0, 1, 2));
  EXPECT_THAT(mean.values.ToDoubles(), ElementsAre(3, 2, 6));
  EXPECT_EQ(mean.dense_shape, Shape{9});
}

TEST(SparseSumTest, ALoneGradientComesOutSortedWhetherOrNotItWas) {
  for (const IndexedSlices& slices : {IndexedSlices{Ids({0, 4, 7}), Floats({1, 2, 3})},
                                      IndexedSlices{Ids({4, 0, 7}), Floats({2, 1, 3})},
                                      IndexedSlices{Ids({0, 4, 4, 7}), Floats({1, 1, 1, 3})}}) {
    RowSum sum;
    sum.Add(slices, 2);
    const RowSum::Rows rows = sum.Finish(InlineExecutor());
    EXPECT_THAT(rows.indices.ToDoubles(), ElementsAre(0, 4, 7));
    EXPECT_THAT(rows.values.ToDoubles(), ElementsAre(2, 4, 6));
    EXPECT_THAT(rows.counts, Each(1));
    EXPECT_TRUE(rows.indices.IsExclusive() && rows.values.IsExclusive());

    sum.StartFrom({rows.indices, rows.values, {3, 1, 2}});
    EXPECT_THAT(sum.Finish(InlineExecutor()).counts, ElementsAre(3, 1, 2));
  }
}

TEST(SparseSumTest, ManyGradientsMatchAPlainMapInBoundedMemory) {
  constexpr int64_t kRows = 300;
  constexpr int64_t kDim = 256;
  std::mt19937_64 random(2);
  ThreadPool pool(3);
  SparseKind::Sum sum = SparseKind({}, pool).NewSum();
  std::map<int64_t, std::pair<float, float>> totals_and_counts;
  for (int gradient = 1; gradient <= 100; ++gradient) {
    std::vector<int64_t> indices(kRows);
    std::map<int64_t, float> coalesced;
    for (int64_t& index : indices) {
      index = static_cast<int64_t>(random() % 500) * 0x10101010101;
      coalesced[index] += static_cast<float>(gradient);
    }
    for (const auto& [index, value] : coalesced) {
      totals_and_counts[index].first += value;
      ++totals_and_counts[index].second;
    }
    sum.Add({Ids(indices), Tensor::Full(DType::kFloat32, {kRows, kDim}, gradient)}, false);
    EXPECT_LT(sum.byte_size(), 5 << 20);
  }

  const IndexedSlices mean = sum.Finish();

  ASSERT_EQ(mean.indices.size(), totals_and_counts.size());
  int64_t row = 0;
  for (const auto& [index, expected] : totals_and_counts) {
    EXPECT_EQ(mean.indices.values<int64_t>()[row], index);
    EXPECT_THAT(mean.values.Rows(row, row + 1).ToDoubles(), Each(expected.first / expected.second));
    ++row;
  }
}

TEST(SparseKindTest, RefusesMalformedSlices) {
  const SparseKind kind({.shape = {kUnknownDim, 2}}, InlineExecutor());
  const Tensor row = Tensor::Zeros(DType::kFloat32, {1, 2});
  const std::pair<IndexedSlices, const char*> kCases[] = {
      {{Floats({0}), row}, "must be int64"},
      {{Ids({0, 1}), row}, "each of the 2 indices"},
      {{Ids({0}), Floats({1})}, "[?, 2]"},
      {{Ids({-1}), row}, "index -1"},
      {{Ids({4}), row, Shape{4, 2}}, "index 4"},
      {{Ids({0}), row, Shape{4, 3}}, "dense_shape is [4, 3]"},
      {{Ids({0}), row, Shape{-1, 2}}, "negative"},
  };
  for (const auto& [slices, message] : kCases) {
    EXPECT_TRUE(Fails(kind.Validate(slices), kInvalid, {message}));
  }
  EXPECT_EQ(Must(kind.Validate({Tensor::Outline(DType::kInt64, {1}), row})), Shape{2});
}

}  // namespace
}  // namespace gradpool::test
