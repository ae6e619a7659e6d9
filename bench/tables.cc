// What an embedding table costs as it grows: the time of a step, its memory, and its pauses.
// It drives a model's parameters directly, on one thread.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/status.h"
#include "model/engine/parameters.h"
#include "spec/hyperparameters.h"

namespace gradpool {
namespace {

constexpr int64_t kDim = 16;
constexpr size_t kSamples = 1000;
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

  double TimeLookup(int64_t batch) {
    const Tensor ids = RandomIds(batch, rows_, random_);
    return Microseconds([&] { Lookup(ids); });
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
    return parameters_.Lookup({{"t", ids}}, {}, update_.step).value().rows["t"];
  }

  std::shared_ptr<const ModelSpec> spec_;
  std::shared_ptr<MemoryBudget> budget_ = std::make_shared<MemoryBudget>(uint64_t{1} << 40);
  BundleKind kind_;
  Parameters parameters_;
  Parameters::Update update_;
  int64_t rows_ = 0;
  std::mt19937_64 random_;
};

void MeasureGrowth(int64_t most_rows) {
  absl::PrintF("\n%10s %22s %12s %12s %8s %12s %14s\n", "rows", "resident bytes a row",
               "create, ns", "find, ns", "ratio", "step, ns", "longest, ms");
  const double before = ResidentBytes();
  TableUnderTest table;
  for (const int64_t rows : {most_rows / 50, most_rows / 10, most_rows}) {
    const std::vector<double> creations = table.GrowTo(rows);
    const double bytes = (ResidentBytes() - before) / static_cast<double>(rows);
    std::vector<double> finds(kSamples);
    std::vector<double> steps(kSamples);
    for (double& time : finds) time = table.TimeLookup(kGrowthBatch);
    for (double& time : steps) time = table.TimeStep(kGrowthBatch);
    constexpr double kToNanosecondsAnId = 1000.0 / kGrowthBatch;
    const double create = Quantile(creations, 0.5) * kToNanosecondsAnId;
    const double find = Quantile(finds, 0.5) * kToNanosecondsAnId;
    absl::PrintF("%10d %22.1f %12.0f %12.0f %8.2f %12.0f %14.1f\n", rows, bytes, create, find,
                 create / find, Quantile(steps, 0.5) * kToNanosecondsAnId,
                 Quantile(creations, 1) / 1000);
  }
}

}  // namespace
}  // namespace gradpool

int main(int count, char** words) {
  int64_t rows = 50'000'000;
  if (count > 1 &&
      (count != 3 || std::string(words[1]) != "--rows" || !absl::SimpleAtoi(words[2], &rows))) {
    std::fputs("usage: ./run bench tables [--rows N], by default 50 million, which need 12 GiB\n",
               stderr);
    return 2;
  }
  absl::PrintF("float32 rows of dim %d under SparseAdam: %d bytes of weights and state\n",
               gradpool::kDim, gradpool::kStateBytes);
  gradpool::MeasureGrowth(rows / 50'000 * 50'000);
}
