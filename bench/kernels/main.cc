// What a model's arithmetic costs, with no network.
//
//   bench_kernels [bandwidth] [dense] [sparse]
#include <algorithm>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/buffer.h"
#include "base/thread_pool.h"
#include "bench/kernels/kernels.h"

int main(int argc, char** argv) {
  using namespace gradpool;
  std::vector<std::string_view> names(argv + 1, argv + argc);
  if (names.empty()) names = {"bandwidth", "dense", "sparse"};

  KeepFreedHeapMemory();  // As the server does.
  const auto threads = static_cast<int>(std::thread::hardware_concurrency());
  ThreadPool pool(threads);
  absl::PrintF("%d threads, %s\n", threads, bench::InstructionSet());
  for (const std::string_view name : names) {
    absl::PrintF("\n");
    if (name == "bandwidth") {
      bench::MeasureBandwidth(pool);
    } else if (name == "dense") {
      bench::MeasureDenseRounds(pool);
    } else if (name == "sparse") {
      bench::MeasureSparseRounds(pool);
    } else {
      absl::FPrintF(stderr, "usage: bench_kernels [bandwidth] [dense] [sparse]\n");
      return 2;
    }
  }
}
