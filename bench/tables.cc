// What an embedding table costs as it grows: the time of a step, its memory, and its pauses.
// It drives a model's parameters directly, on one thread, and then as a worker does, through a
// server.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "base/status.h"
#include "gradpool/client.h"
#include "gradpool/server.h"
#include "model/engine/parameters.h"
#include "spec/hyperparameters.h"

namespace gradpool {
namespace {

constexpr int64_t kDim = 16;
constexpr int64_t kSmall = 10'000;
constexpr int64_t kLarge = 10'000'000;
constexpr int64_t kGrowthBatch = 1000;
constexpr int64_t kStateBytes = 3 * kDim * sizeof(float);  // The weights and two moments.

template <typename Body>
double Microseconds(Body body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

double Quantile(std::vector<double> values, double fraction) {
  std::ranges::sort(values);
  return values[static_cast<size_t>(fraction * static_cast<double>(values.size() - 1))];
}

double ResidentBytes() {
  double size = 0;
  double resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * static_cast<double>(sysconf(_SC_PAGESIZE));
}

ModelSpec OneTable() { return {.tables = {{"t", {.dim = kDim}}}, .optimizer = SparseAdam{}}; }

Tensor RandomIds(int64_t count, int64_t rows, std::mt19937_64& random) {
  Tensor ids = Tensor::Uninitialized(DType::kInt64, {count});
  for (int64_t& id : ids.mutable_values<int64_t>()) id = static_cast<int64_t>(random() % rows);
  return ids;
}

class TableUnderTest {
 public:
  TableUnderTest()
      : spec_(std::make_shared<ModelSpec>(OneTable())),
        kind_(spec_, InlineExecutor()),
        parameters_(spec_, {}, InlineExecutor(), *budget_),
        update_{0, HyperparametersOf(*spec_)} {}

  // Returns the time of each lookup.
  std::vector<double> GrowTo(int64_t rows) {
    std::vector<double> times;
    for (std::vector<int64_t> ids(kGrowthBatch); rows_ < rows; rows_ += kGrowthBatch) {
      std::iota(ids.begin(), ids.end(), rows_);
      times.push_back(Microseconds([&] { Lookup(Tensor::Vector(ids)); }));
    }
    GP_CHECK(parameters_.TableSizes()["t"] == rows);
    return times;
  }

  // A lookup of random rows, and then their gradient.
  double TimeStep(int64_t batch) {
    const Tensor ids = RandomIds(batch, rows_, random_);
    return Microseconds([&] {
      Bundle bundle = {"worker", {{"t", IndexedSlices{ids, Lookup(ids)}}}};
      GP_CHECK(kind_.CheckType(bundle).ok() && kind_.Validate(bundle).ok());
      BundleSum sum = kind_.NewSum();
      sum.Add(std::move(bundle), /*closed=*/true);
      GP_CHECK(parameters_.Apply(*parameters_.BeginEnding(std::move(sum), update_)).grad_norm > 0);
      ++update_.step;
    });
  }

 private:
  Tensor Lookup(const Tensor& ids) {
    return parameters_.Lookup({{"t", ids}}, /*create=*/true, update_.step).value()["t"];
  }

  std::shared_ptr<const ModelSpec> spec_;
  std::shared_ptr<MemoryBudget> budget_ = std::make_shared<MemoryBudget>(uint64_t{1} << 40);
  BundleKind kind_;
  Parameters parameters_;
  Parameters::Update update_;
  int64_t rows_ = 0;
  std::mt19937_64 random_;
};

class ServedTable {
 public:
  ServedTable(const Client& client, int64_t rows)
      : model_(client.OpenModel(std::to_string(rows), OneTable()).value()), rows_(rows) {
    std::vector<int64_t> ids(kSmall);
    for (int64_t first = 0; first < rows; first += kSmall) {
      std::iota(ids.begin(), ids.end(), first);
      GP_CHECK(model_.Lookup({{"t", Tensor::Vector(ids)}}).ok());
    }
    GP_CHECK(model_.Info().value().table_rows.at("t") == rows);
  }

  double TimeStep(int64_t batch) {
    const Tensor ids = RandomIds(batch, rows_, random_);
    return Microseconds([&] {
      const LookupResult found = model_.Lookup({{"t", ids}}).value();
      const NamedGradients gradient = {{"t", IndexedSlices{ids, found.rows.at("t")}}};
      GP_CHECK(model_.Step(gradient, found.step).value().grad_norm > 0);
    });
  }

 private:
  Model model_;
  int64_t rows_;
  std::mt19937_64 random_;
};

void MeasureGrowth(TableUnderTest& table) {
  const double before = ResidentBytes();
  std::vector<double> times;
  for (const int64_t rows : {kLarge / 100, kLarge / 10, kLarge}) {
    std::ranges::copy(table.GrowTo(rows), std::back_inserter(times));
    absl::PrintF("%8d rows: %.1f resident bytes a row (weights and state %d, bound %.0f)\n", rows,
                 (ResidentBytes() - before) / static_cast<double>(rows), kStateBytes,
                 1.25 * kStateBytes + 32);
  }
  absl::PrintF("a lookup of %d new ids: median %.2f ms, longest %.2f ms\n", kGrowthBatch,
               Quantile(times, 0.5) / 1000, Quantile(times, 1) / 1000);
}

template <typename AnyTable>
void CompareSteps(AnyTable& small, AnyTable& large, int64_t batch) {
  std::vector<double> small_times;
  std::vector<double> large_times;
  // In runs, so that the small table is as warm in the cache as it would be alone.
  for (int run = 0; run < 10; ++run) {
    for (int i = 0; i < 200; ++i) small_times.push_back(small.TimeStep(batch));
    for (int i = 0; i < 200; ++i) large_times.push_back(large.TimeStep(batch));
  }
  const double at_small = Quantile(small_times, 0.5);
  const double at_large = Quantile(large_times, 0.5);
  absl::PrintF("a step of %4d ids: %6.1f us at %d rows, %6.1f us at %d rows, ratio %.2f\n", batch,
               at_small, kSmall, at_large, kLarge, at_large / at_small);
}

constexpr int64_t kBatches[] = {32, 1024, 4096};

void MeasureAlone() {
  TableUnderTest small;
  TableUnderTest large;
  small.GrowTo(kSmall);
  MeasureGrowth(large);
  for (const int64_t batch : kBatches) CompareSteps(small, large, batch);
}

void MeasureServed() {
  const Server server = Server::Start().value();
  const Client client = Connect(server.address()).value();
  ServedTable small(client, kSmall);
  ServedTable large(client, kLarge);
  for (const int64_t batch : kBatches) CompareSteps(small, large, batch);
}

}  // namespace
}  // namespace gradpool

int main() {
  absl::PrintF("float32 rows of dim %d under SparseAdam, with no network\n", gradpool::kDim);
  gradpool::MeasureAlone();
  absl::PrintF("through a server on loopback\n");
  gradpool::MeasureServed();
}
