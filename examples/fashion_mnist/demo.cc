// Starts a daemon and four workers, slows one down and then kills it, and reports on the training.
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/process.h"
#include "examples/data/accuracy.h"
#include "examples/data/fashion_mnist.h"
#include "examples/fashion_mnist/network.h"
#include "gradpool/client.h"

namespace gradpool::examples {
namespace {

constexpr int kWorkers = 4;
constexpr int64_t kReportEvery = 200;
// The slow worker is frozen for two thirds of the time.
constexpr absl::Duration kRunsFor = absl::Milliseconds(20);
constexpr absl::Duration kFrozenFor = absl::Milliseconds(40);

class Reporter {
 public:
  explicit Reporter(ImageBatch test) : test_(std::move(test)) {}

  // Returns the test accuracy.
  double Report(const Snapshot& now, int64_t stale) {
    const auto logits = [&](const autodiff::Weights& w) {
      return network_.Logits(w, test_.images);
    };
    const double accuracy =
        Accuracy(autodiff::Evaluate(now.variables, logits).value(), test_.labels);
    const absl::Time time = absl::Now();
    absl::PrintF("%5d  %6.1f s  %6.3f  %8.4f  %7.0f  %5d\n", now.step,
                 absl::ToDoubleSeconds(time - began_), now.metrics.at("loss"), accuracy,
                 (now.step - last_step_) / absl::ToDoubleSeconds(time - last_time_), stale);
    last_step_ = now.step;
    last_time_ = time;
    return accuracy;
  }

  bool IsDue(int64_t step) const { return step / kReportEvery > last_step_ / kReportEvery; }

 private:
  const fashion::Network network_;
  const ImageBatch test_;
  const absl::Time began_ = absl::Now();
  absl::Time last_time_ = began_;
  int64_t last_step_ = 0;
};

void CheckOn(std::vector<Process>& workers) {
  for (Process& worker : workers) {
    if (worker.Poll().value_or(0) != 0) throw std::runtime_error("a worker has failed");
  }
}

Model JoinOnceCreated(const Client& client, std::vector<Process>& workers) {
  while (true) {
    absl::StatusOr<Model> model = client.JoinModel(fashion::kModelName);
    if (!absl::IsNotFound(model.status())) return std::move(model).value();
    CheckOn(workers);
    absl::SleepFor(kRunsFor);
  }
}

void RunDemo() {
  ImageBatch test = FashionMnist::Load(FashionMnist::kTest).value().All();
  const std::string folder = ProgramFolder();
  Process daemon =
      Process::Start({folder + "gradpool", "serve", "--listen", "127.0.0.1:0"}).value();
  const std::string ready = daemon.ReadLine().value_or("");
  if (!ready.starts_with("listening on ")) throw std::runtime_error("the daemon did not start");
  const std::string address = ready.substr(ready.rfind(' ') + 1);
  setenv("GRADPOOL_ADDRESS", address.c_str(), /*overwrite=*/1);

  std::vector<Process> workers;
  workers.reserve(kWorkers);
  for (int i = 0; i < kWorkers; ++i) {
    workers.push_back(Process::Start({folder + "fashion_mnist_worker"}).value());
  }
  absl::PrintF("A daemon at %s and %d workers. Each step needs 3 of them, and one is slow.\n\n",
               address, kWorkers);
  const Model model = JoinOnceCreated(Connect(address).value(), workers);

  absl::PrintF(" step      time    loss  accuracy  steps/s  stale\n");
  Reporter reporter(std::move(test));
  double accuracy = 0;
  for (int64_t step = 0; step < fashion::kSteps;) {
    const bool has_slow_worker = std::ssize(workers) == kWorkers;
    if (has_slow_worker) workers.back().Signal(SIGSTOP);
    absl::SleepFor(kFrozenFor);
    if (has_slow_worker) workers.back().Signal(SIGCONT);
    absl::SleepFor(kRunsFor);
    CheckOn(workers);

    const ModelInfo info = model.Info().value();
    step = info.step;
    if (reporter.IsDue(step)) accuracy = reporter.Report(model.Pull().value(), info.stale);
    if (has_slow_worker && step >= fashion::kSteps / 2) {
      workers.pop_back();
      absl::PrintF("       the slow worker has been killed\n");
    }
  }
  absl::PrintF("\ntest accuracy %.4f\n", accuracy);
}

}  // namespace
}  // namespace gradpool::examples

int main() try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  gradpool::examples::RunDemo();
} catch (const std::exception& error) {
  std::fprintf(stderr, "demo: %s\n", error.what());
  return 1;
}
