#include <algorithm>
#include <cmath>
#include <list>
#include <numeric>
#include <random>

#include "base/threads/thread_pool.h"
#include "tests/model/learner.h"

namespace gradpool::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Key;
constexpr auto kExhausted = absl::StatusCode::kResourceExhausted;
constexpr auto kZeros = Table::Init::kZeros;

ModelSpec With(const Table& table, const Optimizer& optimizer = Sgd{.lr = 1}) {
  return {.tables = {{"t", table}}, .optimizer = optimizer};
}

std::vector<int64_t> Range(int64_t begin, int64_t end) {
  std::vector<int64_t> ids(end - begin);
  std::iota(ids.begin(), ids.end(), begin);
  return ids;
}

std::vector<double> Look(Learner& learner, const std::vector<int64_t>& ids, bool create = true) {
  return Must(learner.parameters.Lookup({{"t", Ids(ids)}}, {create}, learner.update.step))
      .rows["t"]
      .ToDoubles();
}

TableRows Export(const Learner& learner, uint64_t part = 0, uint64_t parts = 1) {
  return learner.parameters.TableNamed("t")
      .Export({.part = part, .parts = parts, .with_state = true, .is_sorted = true})
      .rows;
}

std::vector<int64_t> IdsOf(const TableRows& rows) {
  return {rows.ids.values<int64_t>().begin(), rows.ids.values<int64_t>().end()};
}

TEST(TableTest, AnyInt64IsAnIdInALookupOfAnyShape) {
  Learner learner(With({.dim = 1, .init = kZeros}));
  learner.Step({{"t", Column({INT64_MAX, -1, 0, INT64_MIN, -1}, {1, 2, 3, 4, 5})}});
  const Tensor ids = Ids({INT64_MIN, -1, 0, INT64_MAX}).Reshape({2, 2});
  const Tensor rows = Must(learner.parameters.Lookup({{"t", ids}}, {}, 1)).rows["t"];

  EXPECT_EQ(rows.shape(), (Shape{2, 2, 1}));
  EXPECT_THAT(rows.ToDoubles(), ElementsAre(-4, -7, -3, -1));
  EXPECT_THAT(IdsOf(Export(learner)), ElementsAre(INT64_MIN, -1, 0, INT64_MAX));
  EXPECT_TRUE(Fails(learner.parameters.CheckLookup({{"t", Floats({1})}}),
                    absl::StatusCode::kInvalidArgument, {"int64"}));
  EXPECT_TRUE(Fails(learner.parameters.CheckLookup({{"u", ids}}),
                    absl::StatusCode::kInvalidArgument, {"\"u\"", "\"t\""}));
}

TEST(TableTest, InitialValuesDependOnlyOnTheSeedAndTheId) {
  for (const DType dtype : {DType::kFloat16, DType::kFloat32, DType::kFloat64}) {
    Learner first(With({.dim = 7, .dtype = dtype, .seed = 1}));
    Learner second(With({.dim = 7, .dtype = dtype, .seed = 1}, Adam{}));
    Learner reseeded(With({.dim = 7, .dtype = dtype, .seed = 2}));
    const std::vector<double> unborn = Look(first, {5}, /*create=*/false);
    EXPECT_EQ(first.parameters.TableSizes()["t"], 0);
    Look(second, {9, 8, 5});

    EXPECT_EQ(Look(first, {5}), unborn);
    EXPECT_EQ(Look(second, {5}), unborn);
    EXPECT_NE(Look(first, {6}), unborn);
    EXPECT_NE(Look(reseeded, {5}), unborn);
  }
}

// Stored tables go on drawing their new rows, so this must never change.
std::vector<double> NormalRow(uint64_t seed, int64_t id, size_t dim, double scale) {
  constexpr uint64_t kStride = 0x9E3779B97F4A7C15;
  std::vector<double> row;
  for (uint64_t state = Scramble(Scramble(seed + kStride) ^ id); row.size() < dim;) {
    const uint64_t bits = Scramble(state += kStride);
    const double x = (static_cast<int32_t>(bits) + 0.5) * 0x1p-31;
    const double y = (static_cast<int32_t>(bits >> 32) + 0.5) * 0x1p-31;
    const double square = x * x + y * y;
    if (square >= 1) continue;
    for (const double value : {x, y})
      row.push_back(value * std::sqrt(-2 * std::log(square) / square) * scale);
  }
  row.resize(dim);
  return row;
}

TEST(TableTest, NormalValuesAreThoseOfThePolarMethodToTheLastBit) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    for (const int64_t dim : {1, 7, 600}) {
      Learner learner(With({.dim = dim, .dtype = dtype, .seed = 5}));
      std::vector<double> wanted;
      const std::vector<int64_t> ids = Range(-50, 60'000 / dim);
      for (const int64_t id : ids)
        std::ranges::copy(NormalRow(5, id, dim, 0.01), std::back_inserter(wanted));
      EXPECT_TRUE(Look(learner, ids) ==
                  Tensor::Vector(wanted).Cast(WideType(dtype)).Cast(dtype).ToDoubles())
          << dim;
    }
  }
}

TEST(TableTest, InitialValuesHaveTheirDistribution) {
  const struct {
    Table::Init init;
    double variance, kurtosis;
  } kCases[] = {{Table::Init::kNormal, 4, 3}, {Table::Init::kUniform, 4.0 / 3, 1.8}};
  for (const auto& c : kCases) {
    Learner learner(With({.dim = 5, .init = c.init, .init_scale = 2}));
    const std::vector<double> values = Look(learner, Range(0, 20'000), false);
    const auto moment = [&](int power) {
      double sum = 0;
      for (const double value : values) sum += std::pow(value, power);
      return sum / values.size();
    };
    EXPECT_NEAR(moment(1), 0, 0.02);
    EXPECT_NEAR(moment(2), c.variance, 0.05);
    EXPECT_NEAR(moment(4) / moment(2) / moment(2), c.kurtosis, 0.05);
  }
}

TEST(TableTest, OnlyNamedRowsMoveWhateverTheOptimizer) {
  Learner learner(With({.dim = 1, .init = kZeros}, Sgd{.lr = 1, .momentum = 0.5}));
  learner.Step({{"t", Column({1, 2}, {4, 4})}});
  learner.Step({{"t", Column({2}, {0})}});
  EXPECT_THAT(Look(learner, {1, 2}), ElementsAre(-4, -6));
}

TEST(TableTest, AnIdIsAdmittedAtItsKthSighting) {
  Learner learner(With({.dim = 1, .init = kZeros, .admit_after = 3}));
  Look(learner, {1, 2, 2, 2, 1});
  Look(learner, {1}, /*create=*/false);
  learner.Step({{"t", Column({1, 2}, {5, 5})}});
  EXPECT_THAT(IdsOf(Export(learner)), ElementsAre(2));
  EXPECT_THAT(Look(learner, {1, 2}), ElementsAre(0, -5));
  EXPECT_THAT(IdsOf(Export(learner)), ElementsAre(1, 2));
}

TEST(TableTest, SightingsAreBoundedAndKeepTheRecent) {
  constexpr int64_t kMany = Sightings::kGeneration;
  Learner learner(With({.dim = 1, .init = kZeros, .admit_after = 2}));
  for (int64_t i = 0; i < 3; ++i) Look(learner, Range(i * kMany, (i + 1) * kMany));
  EXPECT_GT(learner.budget->usage().stored, 2 * kMany * 16);
  EXPECT_LT(learner.budget->usage().stored, 18'000'000);
  Look(learner, {2 * kMany - 1});
  Look(learner, {0});
  EXPECT_THAT(IdsOf(Export(learner)), ElementsAre(2 * kMany - 1));
}

TEST(TableTest, IdleRowsAreEvictedAndStartAfresh) {
  Learner learner(With({.dim = 1, .init = kZeros, .evict_after = 2}));
  learner.Step({{"t", Column({1, 2, 3}, {1, 1, 1})}});
  Look(learner, {1});
  learner.Step({});
  Look(learner, {2}, /*create=*/false);
  EXPECT_THAT(IdsOf(Export(learner)), ElementsAre(1, 2, 3));
  learner.Step({});
  EXPECT_THAT(IdsOf(Export(learner)), ElementsAre(1));
  learner.Step({});
  EXPECT_EQ(learner.budget->usage().stored, 0);
  EXPECT_THAT(Look(learner, {1}), ElementsAre(0));
}

TEST(TableTest, ATableThatALoadLeavesOutAgesFromTheLoadedStep) {
  for (const int64_t step : {0, 1000}) {
    Learner learner(With({.dim = 1, .evict_after = 1}));
    learner.update.step = 500;
    Look(learner, {1});
    learner.Load({.step = step});
    learner.Step({});
    EXPECT_THAT(IdsOf(Export(learner)), ElementsAre(1));
    learner.Step({});
    EXPECT_THAT(IdsOf(Export(learner)), IsEmpty());
  }
}

TEST(TableTest, ALoadMakesNoRowYoungAgain) {
  Learner learner(With({.dim = 1, .evict_after = 3}));
  Look(learner, {1});
  for (int i = 0; i < 3; ++i) learner.Step({});
  Look(learner, {2});
  ModelState state = learner.State();
  for (const ModelState& load : {ModelState{.step = 500}, ModelState{.tables = state.tables}}) {
    learner.Load(state);
    learner.Load(load);
    learner.Step({});
    EXPECT_THAT(IdsOf(Export(learner)), ElementsAre(2));
  }
}

TEST(TableTest, ADeterministicTableEvictsOnlyAtTheEndOfAStep) {
  ModelSpec spec = With({.dim = 1, .max_rows = 1});
  spec.deterministic = true;
  Learner learner(spec);
  Look(learner, {1, 2});
  EXPECT_THAT(IdsOf(Export(learner)), ElementsAre(1, 2));
  learner.Step({});
  EXPECT_THAT(IdsOf(Export(learner)), ElementsAre(2));
}

// A table of dim 1 under SGD, written as plainly as can be.
struct PlainTable {
  struct Row {
    float value;
    int64_t last_used;
    std::list<int64_t>::iterator place;
  };

  float& Use(int64_t id, int64_t step) {
    const auto [row, is_new] = rows.try_emplace(id);
    if (!is_new) by_use.erase(row->second.place);
    row->second = {row->second.value, step, by_use.insert(by_use.end(), id)};
    return row->second.value;
  }
  void Evict(size_t max_rows, int64_t used_by) {
    while (!rows.empty() && (rows.size() > max_rows || rows[by_use.front()].last_used <= used_by)) {
      rows.erase(by_use.front());
      by_use.pop_front();
    }
  }

  std::map<int64_t, Row> rows;
  std::list<int64_t> by_use;
};

TEST(TableTest, MatchesAPlainTableAsItGrowsAndShrinks) {
  constexpr int64_t kMaxRows = 12'000;
  constexpr int64_t kEvictAfter = 6;
  ThreadPool pool(2);
  Learner learner(
      With({.dim = 1, .init = kZeros, .evict_after = kEvictAfter, .max_rows = kMaxRows}), pool);
  PlainTable plain;
  std::mt19937_64 random(3);
  for (int64_t step = 0; step < 60; ++step) {
    std::vector<int64_t> ids(step % 20 < 10 ? 3000 : 20);
    for (int64_t& id : ids) id = static_cast<int64_t>(random() % 30'000 << 49);
    std::vector<double> expected;
    expected.reserve(ids.size());
    for (const int64_t id : ids) expected.push_back(plain.Use(id, step));
    plain.Evict(kMaxRows, -1);
    ASSERT_EQ(Look(learner, ids), expected) << "step " << step;

    learner.Step({{"t", Column(ids, std::vector<float>(ids.size(), 1))}});
    std::ranges::sort(ids);
    for (const int64_t id : ids) --plain.Use(id, step);
    plain.Evict(kMaxRows, step - kEvictAfter);
    ASSERT_EQ(learner.parameters.TableSizes()["t"], plain.rows.size()) << "step " << step;
  }
}

TEST(TableTest, MemoryStaysWithinItsBoundAtEverySize) {
  for (const int64_t dim : {1, 64}) {
    Learner learner(With({.dim = dim, .init = kZeros, .max_rows = 1'000'000}, Adam{}));
    for (int64_t rows = 0; rows < 100'000;) {
      const int64_t more = 1 + rows / 10;
      Must(learner.parameters.Lookup({{"t", Ids(Range(rows, rows + more))}}, {}, 0));
      rows += more;
      const uint64_t values = rows * dim * 3 * sizeof(float);
      ASSERT_GT(learner.budget->usage().stored, values);
      ASSERT_LE(learner.budget->usage().stored, 1.25 * values + 32 * rows + (150 << 10));
    }
  }
}

TEST(TableTest, ALargeTableKeepsItsRowsAsItShrinks) {
  constexpr int64_t kDim = 5000;
  Learner learner(With({.dim = kDim, .init = kZeros, .evict_after = 1}));
  for (int64_t id = 0; id < 4500; ++id) {
    Must(learner.parameters.Import("t", {Ids({id}), Tensor::Full(DType::kFloat32, {1, kDim}, id)},
                                   0));
  }
  EXPECT_GT(learner.budget->usage().stored, 90'000'000);
  learner.Step({});
  Look(learner, {7, 3999, 4499});
  learner.Step({});

  EXPECT_LT(learner.budget->usage().stored, 100'000);
  for (const int64_t id : {7, 3999, 4499}) EXPECT_THAT(Look(learner, {id}), testing::Each(id));
}

TEST(TableTest, ALookupThatDoesNotFitChangesNoTable) {
  Learner learner({.tables = {{"a", {.dim = 1}}, {"b", {.dim = 256}}}, .optimizer = Sgd{}},
                  InlineExecutor(), /*memory=*/1 << 20);
  const Tensor ids = Ids(Range(0, 2000));
  EXPECT_TRUE(Fails(learner.parameters.Lookup({{"a", ids}, {"b", ids}}, {}, 0), kExhausted,
                    {"table \"b\"", "--max-memory"}));
  EXPECT_TRUE(Fails(learner.parameters.Import("b", {ids, Noise({2000, 256}, 0)}, 0), kExhausted));
  EXPECT_EQ(learner.parameters.TableSizes()["a"], 0);
  EXPECT_EQ(learner.budget->usage().stored, 0);
}

TEST(TableTest, PartsOfAnExportRebuildTheTable) {
  const ModelSpec spec = With({.dim = 3, .dtype = DType::kBFloat16}, Adam{});
  const IndexedSlices gradient = {Ids(Range(-450, 450)), Noise({900, 3}, 0)};
  Learner source(spec);
  source.Step({{"t", gradient}});
  Learner copy(spec);
  for (int64_t part = 0; part < 3; ++part) {
    const TableRows rows = Export(source, part, 3);
    EXPECT_NEAR(rows.ids.size(), 300, 50);
    EXPECT_TRUE(std::ranges::is_sorted(IdsOf(rows)));
    Must(copy.parameters.Import("t", rows, 0));
  }
  source.Step({{"t", gradient}});
  copy.Step({{"t", gradient}});

  TableRows rows = Export(copy);
  EXPECT_THAT(rows.state,
              ElementsAre(Key("exp_avg"), Key("exp_avg_sq"), Key("master"), Key("step")));
  EXPECT_EQ(rows.state["master"].ToDoubles(), Export(source).state["master"].ToDoubles());
  EXPECT_TRUE(Fails(copy.parameters.CheckExport("t", 3, 3), absl::StatusCode::kInvalidArgument,
                    {"part is 3 of 3"}));
  EXPECT_EQ(copy.parameters.TableNamed("t").BytesOf({}), 900 * (8 + 3 * 2));
}

TEST(TableTest, ImportOverwritesRowsAndTheirState) {
  Learner learner(With({.dim = 1, .admit_after = 2}, Adagrad{.initial_accumulator_value = 0.5}));
  Look(learner, {1, 1});
  learner.Step({{"t", Column({1}, {3})}});
  const IndexedSlices rows = Column({1, 2, 2}, {7, 8, 9});
  Must(learner.parameters.Import("t", {rows.indices, rows.values}, 1));

  EXPECT_THAT(Export(learner).values.ToDoubles(), ElementsAre(7, 9));
  EXPECT_THAT(Export(learner).state["sum"].ToDoubles(), ElementsAre(0.5, 0.5));
  const std::pair<TableRows, const char*> kCases[] = {
      {{Floats({1}), rows.values}, "the ids must be int64[1]"},
      {{Ids({1}), rows.values}, "must be float32[1, 1], not float32[3, 1]"},
      {{Ids({1}), Column({1}, {NAN}).values}, "NaN"},
      {{rows.indices, rows.values, {{"sum", Floats({1})}}}, "state \"sum\" must be float32[3, 1]"},
      {{rows.indices, rows.values, {{"last_used", Ids({1})}}}, "int64[3, 2]"},
  };
  for (const auto& [bad, message] : kCases) {
    EXPECT_TRUE(Fails(learner.parameters.Import("t", bad, 1), absl::StatusCode::kInvalidArgument,
                      {"table \"t\"", message}));
  }
}

}  // namespace
}  // namespace gradpool::test
