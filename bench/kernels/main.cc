// What a model's arithmetic costs, with no network.
//
//   bench_kernels [bandwidth] [dense] [sparse]
#include <algorithm>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/memory/buffer.h"
#include "base/threads/thread_pool.h"
#include "bench/kernels/kernels.h"

int main(int argc, char** argv) {
  std::vector<std::string_view> names(argv + 1, argv + argc);
  if (names.empty()) names = {"bandwidth", "dense", "sparse"};

  gradpool::KeepFreedHeapMemory();  // As the server does.
  const auto threads = static_cast<int>(std::thread::hardware_concurrency());
  gradpool::ThreadPool pool(threads);
  absl::PrintF("%d threads, %s\n", threads, gradpool::bench::InstructionSet());
  for (const std::string_view name : names) {
    absl::PrintF("\n");
    if (name == "bandwidth") {
      gradpool::bench::MeasureBandwidth(pool);
    } else if (name == "dense") {
      gradpool::bench::MeasureDenseRounds(pool);
    } else if (name == "sparse") {
      gradpool::bench::MeasureSparseRounds(pool);
    } else {
      absl::FPrintF(stderr, "usage: bench_kernels [bandwidth] [dense] [sparse]\n");
      return 2;
    }
  }
}
