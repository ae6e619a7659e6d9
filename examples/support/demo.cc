#include "examples/support/demo.h"

#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_format.h"

namespace gradpool::examples {

Job::Job(const std::string& program, int workers)
    : daemon_(Process::Start({ProgramFolder() + "gradpool", "serve", "--listen", "127.0.0.1:0"})
                  .value()) {
  const std::string ready = daemon_.ReadLine().value_or("");
  if (!ready.starts_with("listening on ")) throw std::runtime_error("the daemon did not start");
  address_ = ready.substr(ready.rfind(' ') + 1);
  setenv("GRADPOOL_ADDRESS", address_.c_str(), /*overwrite=*/1);

  workers_.reserve(workers);
  for (int i = 0; i < workers; ++i) {
    workers_.push_back(Process::Start({ProgramFolder() + program}).value());
  }
}

Model Job::Join(const std::string& name) {
  const Client client = Connect(address_).value();
  while (true) {
    absl::StatusOr<Model> model = client.JoinModel(name);
    if (!absl::IsNotFound(model.status())) return std::move(model).value();
    CheckOnWorkers();
    absl::SleepFor(absl::Milliseconds(20));
  }
}

void Job::CheckOnWorkers() {
  for (Process& worker : workers_) {
    if (worker.Poll().value_or(0) != 0) throw std::runtime_error("a worker has failed");
  }
}

ProgressTable::ProgressTable(int64_t steps_per_line) : steps_per_line_(steps_per_line) {
  absl::PrintF(" step      time    loss  accuracy  steps/s  stale\n");
}

void ProgressTable::Report(const Snapshot& now, double accuracy, int64_t stale) {
  const absl::Time time = absl::Now();
  absl::PrintF("%5d  %6.1f s  %6.3f  %8.4f  %7.0f  %5d\n", now.step,
               absl::ToDoubleSeconds(time - began_), now.metrics.at("loss"), accuracy,
               (now.step - last_step_) / absl::ToDoubleSeconds(time - last_time_), stale);
  last_step_ = now.step;
  last_time_ = time;
}

int RunDemo(double (*train)()) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  absl::PrintF("\ntest accuracy %.4f\n", train());
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "demo: %s\n", error.what());
  return 1;
}

}  // namespace gradpool::examples
