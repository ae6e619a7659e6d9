// A table's snapshots, and new tables made from them.
#include <algorithm>
#include <cmath>
#include <random>

#include "model/tables/bulk.h"
#include "tests/model/driven_table.h"

namespace gradpool::test {
namespace {

// Rows so wide that a few dozen fill a batch.
constexpr int64_t kWide = 1 << 14;

TEST(UntornTable, ASnapshotIsTheTableAsItWasWhateverHappensBetweenItsBatches) {
  const Table kTables[] = {
      {.dim = kWide, .init = Table::Init::kZeros},
      {.dim = kWide, .init = Table::Init::kZeros, .admit_after = 2, .max_rows = 100},
      {.dim = kWide, .dtype = DType::kBFloat16, .init = Table::Init::kZeros, .evict_after = 30},
  };
  for (uint64_t seed = 0; seed < 9; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    Driven original(kTables[seed % 3]);
    for (int i = 0; i < 200; ++i) original.Stir(random, 150);
    const TableRows wanted = original.table.Save();
    const int64_t step = original.step;

    original.table.BeginSnapshot();
    std::vector<TableRows> batches;
    while (true) {
      for (uint64_t i = random() % 40; i > 0; --i) original.Stir(random, 200);
      std::optional<TableRows> batch = original.table.NextOfSnapshot();
      if (!batch) break;
      batches.push_back(*std::move(batch));
    }
    ASSERT_GT(batches.size(), 1);
    std::ranges::shuffle(batches, random);
    Driven restored(original.options);
    restored.RestoreFrom(batches, step);
    ExpectSameBits(restored.table.Save(), wanted);
  }
}

TEST(DurableTable, ARestoredTableGoesOnBitForBit) {
  const Table options = {
      .dim = 3, .dtype = DType::kFloat16, .admit_after = 3, .evict_after = 40, .max_rows = 50};
  std::mt19937_64 random(1);
  Driven original(options);
  for (int i = 0; i < 300; ++i) original.Stir(random, 150);
  Driven restored(options);
  restored.RestoreFrom(original.Batches(), original.step);
  restored.table.RestoreUnsaved(original.table.unsaved());

  std::mt19937_64 same = random;
  for (int i = 0; i < 30; ++i) {
    original.Stir(random, 150);
    restored.Stir(same, 150);
  }
  ExpectSameBits(restored.table.Save(), original.table.Save());
}

TEST(DurableTable, SharesOfItsBatchesAddUpToTheTable) {
  const Table options = {.dim = 2, .admit_after = 2};
  std::mt19937_64 random(2);
  Driven original(options, Adagrad{.rowwise = true});
  for (int i = 0; i < 100; ++i) original.Stir(random, 300);
  const TableRows whole = original.Batches().at(0);

  std::vector<TableRows> shares;
  for (int shard = 0; shard < 3; ++shard) {
    const TableRows& share = shares.emplace_back(
        Must(FilterRows(whole, [&](int64_t id) { return ShardOfId(id, 3) == shard; })));
    EXPECT_EQ(ShardOfId(share.state.at("sightings").values<int64_t>()[0], 3), shard);
    for (const int64_t id : share.ids.values<int64_t>()) EXPECT_EQ(ShardOfId(id, 3), shard);
  }
  Driven joined(options, Adagrad{.rowwise = true});
  joined.RestoreFrom(shares, original.step);
  ExpectSameBits(joined.table.Save(), original.table.Save());
}

TEST(DurableTable, AnEmptyTableHasOneBatchWithItsSightingsAndUpdates) {
  Driven driven({.dim = 1, .admit_after = 5});
  driven.Look({7, 7});
  driven.Step({7}, Floats({1}));
  const std::vector<TableRows> batches = driven.Batches();
  ASSERT_EQ(batches.size(), 1);
  EXPECT_EQ(batches[0].ids.size(), 0);
  EXPECT_EQ(batches[0].state.at("step").item(), 1);
  EXPECT_THAT(batches[0].state.at("sightings").ToDoubles(), testing::ElementsAre(7, 2, 0));
}

TEST(DurableTable, ARestoreTakesAnyValuesButNoOtherForms) {
  Driven driven({.dim = 2});
  const Tensor diverged = Floats({NAN, INFINITY}).Reshape({1, 2});
  Must(driven.table.RestoreBatch({Ids({1}), diverged, {{"exp_avg_sq", diverged}}}, 0));
  const TableRows kWrong[] = {
      {Floats({1}), diverged},
      {Ids({1, 2}), diverged},
      {Ids({1}), diverged, {{"exp_avg", Floats({1})}}},
      {Ids({1}), diverged, {{"step", Floats({-1})}}},
      {Ids({1}), diverged, {{"last_used", Ids({1})}}},
      {Ids({1}), diverged, {{"sightings", Ids({1, 2})}}},
      {Ids({1}), diverged, {{"unheard_of", diverged}}},
  };
  for (const TableRows& rows : kWrong) {
    EXPECT_TRUE(
        Fails(driven.table.RestoreBatch(rows, 0), absl::StatusCode::kInvalidArgument, {"\"t\""}));
  }
  EXPECT_EQ(driven.table.Save().values.ToDoubles().at(1), INFINITY);
}

TEST(BoundedTable, ASnapshotHoldsOnlyTheRowsThatChangeBeforeTheirTurn) {
  constexpr uint64_t kRowBytes = kWide * sizeof(float);
  Driven driven({.dim = kWide, .init = Table::Init::kZeros}, Sgd{});
  driven.Look(Upto(300));
  const auto rows_held = [&] { return driven.budget->usage().in_flight / kRowBytes; };

  driven.table.BeginSnapshot();
  driven.Look(Upto(300));
  EXPECT_EQ(rows_held(), 0);
  const std::optional<TableRows> first = driven.table.NextOfSnapshot();
  EXPECT_LE(first.value_or(TableRows()).values.byte_size(), 8 << 20);
  for (int i = 0; i < 2; ++i) driven.Step({0, 298, 299, 300}, Noise({4, kWide}, i));
  EXPECT_EQ(rows_held(), 2);

  driven.table.EndSnapshot();
  EXPECT_EQ(driven.budget->usage().in_flight, 0);
  EXPECT_FALSE(driven.table.NextOfSnapshot());
}

}  // namespace
}  // namespace gradpool::test
