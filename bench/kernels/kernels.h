// What the parts of bench_kernels share.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/threads/executor.h"

namespace gradpool::bench {

inline double Seconds(absl::FunctionRef<void()> body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// How many arrays a loop only reads, reads and writes back, and only writes.
struct Mix {
  size_t reads = 0, updates = 0, writes = 0;
};

// The least that a loop with this mix can do with elements [begin, end) of `arrays`, which come in
// the order of the mix: it adds them up, and stores the sum. The bounds are multiples of 1024.
void Stream(Mix mix, std::span<float* const> arrays, size_t begin, size_t end);
// The instruction set that Stream and gradpool's kernels use here.
const char* InstructionSet();

// Each prints a table, and aborts if a result is wrong.
void MeasureBandwidth(Executor& executor);
void MeasureDenseRounds(Executor& executor);
void MeasureSparseRounds(Executor& executor);

}  // namespace gradpool::bench
