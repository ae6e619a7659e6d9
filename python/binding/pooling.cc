// The sums of bags of rows, and their gradients. PyTorch's kernels can neither write one table's
// columns of a batch nor write into shared memory, and its backward one sorts the ids again.
//
// The package has checked the arguments, which are the fields of gradpool.torch's Bags.
#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/memory/copy.h"
#include "base/threads/thread_pool.h"
#include "python/binding/arrays.h"
#include "python/binding/call.h"
#include "python/binding/module.h"
#include "tensor/blocks.h"
#include "tensor/row_sums.h"

namespace gradpool::python {
namespace {

// The caller keeps the array alive.
template <typename T>
std::span<T> ElementsOf(nb::handle array) {
  if (array.is_none()) return {};
  const std::span<const std::byte> bytes = BytesOfArray(array);
  return {reinterpret_cast<T*>(const_cast<std::byte*>(bytes.data())), bytes.size() / sizeof(T)};
}

// A row for each sample, in which the features' bags lie side by side.
struct Pooled {
  explicit Pooled(nb::handle array)
      : values(ElementsOf<float>(array).data()),
        samples(nb::len(array)),
        width(nb::cast<size_t>(array.attr("shape")[1])) {}

  // Neither it nor the gradients of its rows will then be in a cache when they are read.
  bool is_large() const { return samples * width * sizeof(float) >= kTooLargeForCaches; }

  float* values;
  size_t samples, width;
};

// One table's part of a batch: a bag for each sample, feature after feature.
struct Bags {
  explicit Bags(nb::handle bags)
      : rows(ElementsOf<float>(bags.attr("rows")).data()),
        dim(nb::cast<size_t>(bags.attr("rows").attr("shape")[1])),
        positions(ElementsOf<const int64_t>(bags.attr("groups").attr("positions"))),
        order(ElementsOf<const int64_t>(bags.attr("groups").attr("order"))),
        starts(ElementsOf<const int64_t>(bags.attr("groups").attr("starts"))),
        bounds(ElementsOf<const int64_t>(bags.attr("bounds"))),
        weights(ElementsOf<const float>(bags.attr("weights")).data()),
        learns(!bags.attr("learn").is_none()) {}

  float* rows;
  size_t dim;
  std::span<const int64_t> positions, order, starts, bounds;
  const float* weights;
  bool learns;
};

void SumOnAll(const kernels::RowSums& sums, Executor& executor) {
  const size_t count = sums.bounds.size() - 1;
  const size_t work = (sums.bounds.back() - sums.bounds.front() + count) * sums.width;
  const size_t tasks = work / (4 * Blocks::kTaskElements) + 1;
  executor.ParallelFor(count, count / tasks + 1,
                       [&](size_t begin, size_t end) { kernels::SumRows(sums, begin, end); });
}

void SumBags(const Bags& bags, const Pooled& pooled, size_t column, Executor& executor) {
  for (size_t bag = 0; bag + 1 < bags.bounds.size(); bag += pooled.samples, column += bags.dim) {
    SumOnAll({.width = bags.dim,
              .rows = bags.rows,
              .row_stride = bags.dim,
              .picks = bags.positions,
              .weights = bags.weights,
              .bounds = bags.bounds.subspan(bag, pooled.samples + 1),
              .out = pooled.values + column,
              .out_stride = pooled.width,
              .past_caches = pooled.is_large()},
             executor);
  }
}

// The gradient of a row is itself a bag, of the gradients of the bags that have the row.
void SumGradients(const Bags& bags, const Pooled& gradient, size_t column, Executor& executor) {
  if (!bags.learns) return;
  std::vector<int64_t> bag_of_id(bags.order.size());  // As its first element in `gradient`.
  for (size_t bag = 0; bag + 1 < bags.bounds.size(); column += bags.dim) {
    for (size_t sample = 0; sample < gradient.samples; ++sample, ++bag) {
      std::fill(bag_of_id.begin() + bags.bounds[bag], bag_of_id.begin() + bags.bounds[bag + 1],
                sample * gradient.width + column);
    }
  }
  std::vector<int64_t> picks(bags.order.size());
  std::vector<float> weights(bags.weights != nullptr ? picks.size() : 0);
  for (size_t i = 0; i < picks.size(); ++i) picks[i] = bag_of_id[bags.order[i]];
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = bags.weights[bags.order[i]];
  SumOnAll({.width = bags.dim,
            .rows = gradient.values,
            .row_stride = 1,
            .picks = picks,
            .weights = weights.empty() ? nullptr : weights.data(),
            .bounds = bags.starts,
            .out = bags.rows,
            .out_stride = bags.dim,
            .past_caches = gradient.is_large()},
           executor);
}

// Calls kSum for each table, with the first of its columns. There is at least one sample.
template <auto kSum>
void ForEachTable(const nb::list& given, nb::handle array, size_t most_threads) {
  const Pooled pooled(array);
  std::vector<Bags> tables;
  size_t work = 0;
  for (const nb::handle bags : given) {
    const Bags& table = tables.emplace_back(bags);
    work += table.positions.size() * table.dim;
  }
  const Unlocked unlocked;
  // Threads that last no longer than the call are safe from a loader's forks.
  constexpr size_t kWorthAThread = size_t{1} << 20;
  const size_t threads = std::min(most_threads, work / kWorthAThread);
  std::optional<ThreadPool> pool;
  Executor& executor = threads > 1 ? pool.emplace(static_cast<int>(threads)) : InlineExecutor();
  size_t column = 0;
  for (const Bags& table : tables) {
    kSum(table, pooled, column, executor);
    column += (table.bounds.size() - 1) / pooled.samples * table.dim;
  }
}

}  // namespace

void BindPooling(nb::module_& module) {
  module.def("sum_bags", ForEachTable<SumBags>);
  module.def("sum_gradients", ForEachTable<SumGradients>);
}

}  // namespace gradpool::python
