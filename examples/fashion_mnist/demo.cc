// Starts a daemon and four workers, slows one down and then kills it, and reports on the training.
#include "examples/support/demo.h"

#include <csignal>
#include <vector>

#include "absl/strings/str_format.h"
#include "examples/data/fashion_mnist.h"
#include "examples/fashion_mnist/network.h"

namespace gradpool::examples {
namespace {

constexpr int kWorkers = 4;
constexpr int64_t kReportEvery = 200;
// The slow worker is frozen for two thirds of the time.
constexpr absl::Duration kRunsFor = absl::Milliseconds(20);
constexpr absl::Duration kFrozenFor = absl::Milliseconds(40);

double Train() {
  const ImageBatch test = FashionMnist::Load(FashionMnist::kTest).value().All();
  Job job("fashion_mnist_worker", kWorkers);
  absl::PrintF("A daemon at %s and %d workers. Each step needs 3 of them, and one is slow.\n\n",
               job.address(), kWorkers);
  const Model model = job.Join(fashion::kModelName);

  std::vector<Process>& workers = job.workers();
  ProgressTable progress(kReportEvery);
  double accuracy = 0;
  for (int64_t step = 0; step < fashion::kSteps;) {
    const bool has_slow_worker = std::ssize(workers) == kWorkers;
    if (has_slow_worker) workers.back().Signal(SIGSTOP);
    absl::SleepFor(kFrozenFor);
    if (has_slow_worker) workers.back().Signal(SIGCONT);
    absl::SleepFor(kRunsFor);
    job.CheckOnWorkers();

    const ModelInfo info = model.Info().value();
    step = info.step;
    if (progress.IsDue(step)) {
      const Snapshot now = model.Pull().value();
      accuracy = fashion::TestAccuracy(now.variables, test);
      progress.Report(now, accuracy, info.stale);
    }
    if (has_slow_worker && step >= fashion::kSteps / 2) {
      workers.pop_back();
      absl::PrintF("       the slow worker has been killed\n");
    }
  }
  return accuracy;
}

}  // namespace
}  // namespace gradpool::examples

int main() { return gradpool::examples::RunDemo(gradpool::examples::Train); }
