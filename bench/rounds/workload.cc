#include "bench/rounds/workload.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <stdexcept>

#include "absl/strings/str_format.h"

namespace gradpool::bench {
namespace {

// A prime, so that a chunk that lands in the wrong place shows.
constexpr int64_t kPeriod = 7;

double GradientAt(int rank, int64_t element) {
  return static_cast<double>((rank + 1) * (1 + element % kPeriod));
}

double Tolerance(const Job& job) { return job.compression == "none" ? 1e-6 : 0x1p-8; }

void Expect(float weight, double expected, double tolerance, int64_t element, int64_t rounds) {
  if (std::abs(weight - expected) <= tolerance * std::abs(expected)) return;
  throw std::runtime_error(absl::StrFormat("weight %d is %.9g after %d rounds, and must be %.9g",
                                           element, weight, rounds, expected));
}

// The sum of all workers' gradients in one round, for the rows `wanted`.
std::vector<double> SumOfRows(const Job& job, int64_t round, const std::vector<int64_t>& wanted) {
  std::vector<double> sum(job.floats);
  for (int rank = 0; rank < job.workers; ++rank) {
    int64_t sent = 0;
    for (const int64_t row : RowsOf(job, rank, round)) {
      if (const auto found = std::ranges::lower_bound(wanted, row);
          found != wanted.end() && *found == row) {
        double* into = &sum[(found - wanted.begin()) * job.width];
        for (int64_t i = 0; i < job.width; ++i) into[i] += GradientAt(rank, sent + i);
      }
      sent += job.width;
    }
  }
  return sum;
}

}  // namespace

void FillGradient(int rank, int64_t first, std::span<float> part) {
  for (float& value : part) value = static_cast<float>(GradientAt(rank, first++));
}

std::vector<int64_t> RowsOf(const Job& job, int rank, int64_t round) {
  std::mt19937_64 random(round * job.workers + rank);
  std::uniform_int_distribution<int64_t> any_row(0, job.table_rows - 1);
  std::vector<bool> taken(job.table_rows);
  std::vector<int64_t> rows(job.floats / job.width);
  for (int64_t& row : rows) {
    row = any_row(random);
    while (taken[row]) row = any_row(random);
    taken[row] = true;
  }
  std::ranges::sort(rows);
  return rows;
}

void CheckWeights(const Job& job, int64_t rounds, int64_t first, std::span<const float> part) {
  const double factor = -job.lr * static_cast<double>(rounds) * (job.workers + 1) / 2;
  const double tolerance = Tolerance(job);
  for (const float weight : part) {
    Expect(weight, factor * GradientAt(0, first), tolerance, first, rounds);
    ++first;
  }
}

void CheckRows(const Job& job, int64_t rounds, int rank, std::span<const float> rows) {
  if (std::ssize(rows) != job.floats) throw std::runtime_error("a lookup has the wrong size");
  const std::vector<int64_t> wanted = RowsOf(job, rank, rounds - 1);
  std::vector<double> weights(job.floats);
  std::vector<double> squares(job.floats, job.initial_accumulator);
  for (int64_t round = 0; round < rounds; ++round) {
    const std::vector<double> sum = SumOfRows(job, round, wanted);
    for (int64_t i = 0; i < job.floats; ++i) {
      if (sum[i] == 0) continue;
      squares[i] += sum[i] * sum[i];
      weights[i] -= job.lr * sum[i] / std::sqrt(squares[i]);
    }
  }
  const double tolerance = std::max(Tolerance(job), 1e-5);
  for (int64_t i = 0; i < job.floats; ++i) Expect(rows[i], weights[i], tolerance, i, rounds);
}

}  // namespace gradpool::bench
