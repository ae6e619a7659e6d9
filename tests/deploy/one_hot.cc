// A worker each of whose pushes adds 1 to a cell that no other push names, on every shard. The
// weights therefore tell how often each push was counted, and where. Output is JSON, one a line.
//
//   one_hot train        pushes until SIGTERM, and prints each push and then its verdict
//   one_hot train FILE   the same for a long job: with more cells, and slowly while FILE exists
//   one_hot read         prints the step, and each copy's cells that are not 0
#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "gradpool/client.h"
#include "spec/placement.h"

namespace gradpool {
namespace {

constexpr char kName[] = "one-hot";
constexpr int64_t kCellsPerClaim = 4096;
constexpr int64_t kCells = 8 * kCellsPerClaim;
constexpr int64_t kCellsOfLongJob = 16 * kCellsPerClaim;
// The cells have a copy in each row of a variable, and more copies in a table. Of two shards, one
// has the first row and the other the last.
constexpr int kShards = 3;
constexpr int64_t kIdsPerCell = 6;
constexpr int kLongestPauseMs = 20;
constexpr absl::Duration kLongestRest = absl::Milliseconds(200);

std::atomic<bool> stopping = false;

ModelSpec Spec(int64_t cells) {
  ModelSpec spec = {.variables = {{"dense", Tensor::Zeros(DType::kFloat32, {kShards, cells})}},
                    .tables = {{"table", {.dim = 1, .init = Table::Init::kZeros}}},
                    .optimizer = Sgd{.lr = 1},
                    .reduction = Reduction::kSum,
                    .settings = {.lease = absl::Seconds(1)}};
  const Placement placement(spec, kShards);
  const auto& pieces = placement.cuts().at("dense").pieces;
  const auto is_a_row = [&](const auto& piece) { return piece.end - piece.begin == cells; };
  if (std::ranges::count_if(pieces, is_a_row) != kShards) {
    throw std::logic_error("the shards do not hold a row of the variable each");
  }
  return spec;
}

NamedGradients GradientFor(int64_t cell, int64_t cells) {
  Tensor dense = Tensor::Zeros(DType::kFloat32, {kShards, cells});
  for (int row = 0; row < kShards; ++row) dense.mutable_values<float>()[row * cells + cell] = -1;
  std::vector<int64_t> ids(kIdsPerCell);
  std::iota(ids.begin(), ids.end(), cell * kIdsPerCell);
  const Tensor rows = Tensor::Full(DType::kFloat32, {kIdsPerCell, 1}, -1);
  return {{"dense", dense}, {"table", IndexedSlices{Tensor::Vector(ids), rows}}};
}

void RequireUntorn(const Snapshot& now) {
  const auto values = now.variables.at("dense").values<float>();
  if (!std::equal(values.begin() + std::ssize(values) / kShards, values.end(), values.begin())) {
    throw std::runtime_error(absl::StrFormat("the shards' copies differ at step %d", now.step));
  }
}

int64_t ClaimCells(const Model& model, int64_t from, int64_t cells) {
  for (int64_t first = from; first < cells; first += kCellsPerClaim) {
    if (model.Claim(std::to_string(first)).value()) return first;
  }
  throw std::runtime_error("all the cells have been claimed");
}

void RestWhileExists(const std::string& file) {
  const absl::Time end = absl::Now() + kLongestRest;
  while (std::filesystem::exists(file) && absl::Now() < end) absl::SleepFor(kLongestRest / 10);
}

void Train(const Client& client, const std::string& brake) {
  std::signal(SIGTERM, [](int) { stopping = true; });
  const int64_t cells = brake.empty() ? kCells : kCellsOfLongJob;
  const Model model = client.OpenModel(kName, Spec(cells)).value();
  const int64_t first = ClaimCells(model, 0, cells);
  std::mt19937_64 random(first);
  int64_t step = model.Pull().value().step;
  for (int64_t cell = first; !stopping; ++cell) {
    if (cell != first && cell % kCellsPerClaim == 0) cell = ClaimCells(model, cell, cells);
    RestWhileExists(brake);
    // As if computing. The others are meanwhile in their calls, where a fault should find them.
    absl::SleepFor(absl::Milliseconds(random() % kLongestPauseMs));
    absl::PrintF("{\"cell\": %d, \"local_step\": %d}\n", cell, step);
    const StepResult result = model.Step(GradientFor(cell, cells), step).value();
    absl::PrintF("{\"cell\": %d, \"accepted\": %s, \"step\": %d, \"count\": %d}\n", cell,
                 result.accepted ? "true" : "false", result.step, result.count);
    RequireUntorn(result);
    step = result.step;
  }
}

void Read(const Model& model) {
  std::vector<std::vector<std::string>> copies(kShards + kIdsPerCell);
  const auto note = [&](int64_t copy, int64_t cell, float value) {
    if (value != 0) copies.at(copy).push_back(absl::StrFormat("[%d, %.9g]", cell, value));
  };
  const Snapshot now = model.Pull().value();
  const auto dense = now.variables.at("dense").values<float>();
  const int64_t cells = std::ssize(dense) / kShards;
  for (int64_t i = 0; i < std::ssize(dense); ++i) note(i / cells, i % cells, dense[i]);
  const TableRows rows = model.ExportRows("table").value();
  for (int64_t i = 0; i < rows.ids.size(); ++i) {
    const int64_t id = rows.ids.values<int64_t>()[i];
    note(kShards + id % kIdsPerCell, id / kIdsPerCell, rows.values.values<float>()[i]);
  }
  absl::PrintF("%d\n", now.step);
  for (const auto& cells : copies) absl::PrintF("[%s]\n", absl::StrJoin(cells, ", "));
}

void Run(const std::string& command, const std::string& file) {
  if (command == "train") return Train(Connect().value(), file);
  if (command == "read") return Read(Connect().value().JoinModel(kName).value());
  throw std::runtime_error("expected train or read");
}

}  // namespace
}  // namespace gradpool

int main(int argc, char** argv) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  gradpool::Run(argc == 2 || argc == 3 ? argv[1] : "", argc == 3 ? argv[2] : "");
} catch (const std::exception& error) {
  std::fprintf(stderr, "one_hot: %s\n", error.what());
  return 1;
}
