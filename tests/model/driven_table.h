// A table with no model around it.
#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "model/optimizers/update.h"
#include "model/tables/embedding_table.h"
#include "spec/optimizers.h"
#include "tests/model/learner.h"

namespace gradpool::test {

inline Rule RuleOf(Optimizer optimizer) {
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
    EmbeddingTable::Plan plan = table.PlanLookup(ids, {}, out, InlineExecutor());
    GP_CHECK(table.ReserveFor(plan).ok());
    table.Lookup(std::move(plan), step, out, InlineExecutor());
  }

  void Step(const std::vector<int64_t>& sorted_ids, const Tensor& gradient) {
    const RuleAtStep at_step = PrepareUpdate(rule, step, table.tally());
    const Tensor indices = Ids(sorted_ids);
    table.BeginUpdate(at_step, &indices, InlineExecutor());
    table.Update(0, gradient.size(), gradient.data());
    table.EndUpdate();
    table.EndStep(step++);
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
      if (jumps) table.JumpTo(step = static_cast<int64_t>(random() % 1000));
    } else if (choice < 4) {
      Must(table.Import({Ids(ids), noise(options.dtype)}, step));
    } else if (choice < 6) {
      table.Delete(ids);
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
  }

  std::shared_ptr<MemoryBudget> budget = std::make_shared<MemoryBudget>(uint64_t{1} << 32);
  Table options;
  Rule rule;
  EmbeddingTable table;
  int64_t step = 0;
  bool jumps = true;
};

inline void ExpectSameBits(TableRows got, TableRows wanted) {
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

inline std::vector<int64_t> Upto(int64_t end) {
  std::vector<int64_t> ids(end);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

}  // namespace gradpool::test
