// A table's snapshots, and new tables made from them.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "model/optimizers/update.h"
#include "model/tables/bulk.h"
#include "model/tables/embedding_table.h"
#include "spec/optimizers.h"
#include "tests/model/learner.h"

namespace gradpool::test {
namespace {

// Rows so wide that a few dozen fill a batch.
constexpr int64_t kWide = 1 << 14;

Rule RuleOf(Optimizer optimizer) {
  optimizer.hyperparameters = WithDefaults(optimizer);
  return Rule(optimizer);
}

// A table that is used as a model uses one.
struct Driven {
  explicit Driven(Table table_options, const Optimizer& optimizer = Adam{})
      : options(std::move(table_options)),
        rule(RuleOf(optimizer)),
        table("t", options, &rule, /*deterministic=*/false, *budget) {}

  void Look(const std::vector<int64_t>& ids) {
    Tensor out = Tensor::Uninitialized(options.dtype, {std::ssize(ids), options.dim});
    table.Lookup(Must(table.PlanLookup(ids, /*create=*/true)), step, out, InlineExecutor());
  }

  void Step(const std::vector<int64_t>& sorted_ids, const Tensor& gradient) {
    const RuleAtStep at_step = PrepareUpdate(rule, step, table.tally());
    const Tensor indices = Ids(sorted_ids);
    table.BeginUpdate(at_step, &indices, InlineExecutor());
    table.Update(0, gradient.size(), gradient.data());
    table.EndUpdate();
    table.EndStep(++step);
  }

  // Does one thing to a few of the ids below `range`.
  void Stir(std::mt19937_64& random, int64_t range) {
    std::vector<int64_t> ids(1 + random() % 6);
    for (int64_t& id : ids) id = static_cast<int64_t>(random() % range);
    const auto noise = [&](DType dtype) {
      return Tensor::Full(dtype, {std::ssize(ids), options.dim},
                          static_cast<double>(random() % 999) / 100);
    };
    const uint64_t choice = random() % 40;
    if (choice == 0) {
      table.JumpTo(step = static_cast<int64_t>(random() % 1000));
    } else if (choice < 4) {
      Must(table.Import({Ids(ids), noise(options.dtype)}, step));
    } else if (choice < 25) {
      Look(ids);
    } else {
      std::ranges::sort(ids);
      ids.erase(std::ranges::unique(ids).begin(), ids.end());
      Step(ids, noise(WideType(options.dtype)));
    }
  }

  std::vector<TableRows> Batches() {
    table.BeginSnapshot();
    std::vector<TableRows> batches;
    while (auto batch = table.NextOfSnapshot()) batches.push_back(*std::move(batch));
    return batches;
  }

  void RestoreFrom(const std::vector<TableRows>& batches, int64_t saved_step) {
    step = saved_step;
    for (const TableRows& batch : batches) Must(table.RestoreBatch(batch, step));
    table.FinishRestore();
  }

  std::shared_ptr<MemoryBudget> budget = std::make_shared<MemoryBudget>(uint64_t{1} << 32);
  Table options;
  Rule rule;
  EmbeddingTable table;
  int64_t step = 0;
};

void ExpectSameBits(TableRows got, TableRows wanted) {
  for (TableRows* rows : {&got, &wanted}) {
    rows->state["ids"] = rows->ids;
    rows->state["values"] = rows->values;
  }
  ASSERT_EQ(got.state.size(), wanted.state.size());
  for (const auto& [name, value] : wanted.state) {
    ASSERT_EQ(Describe(got.state[name]), Describe(value)) << name;
    EXPECT_EQ(std::memcmp(got.state[name].data(), value.data(), value.byte_size()), 0) << name;
  }
}

std::vector<int64_t> Upto(int64_t end) {
  std::vector<int64_t> ids(end);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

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
    const TableRows& share = shares.emplace_back(Must(ShareOfRows(whole, {shard, 3})));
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
  driven.table.FinishRestore();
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
