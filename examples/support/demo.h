// What the demos' drivers share. Failures are thrown, for RunDemo to report.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "base/system/process.h"
#include "gradpool/client.h"

namespace gradpool::examples {

// A daemon and its workers, as child processes. None outlives this object, or this process.
class Job {
 public:
  // `program` is the name of a program beside this one. It finds the daemon by $GRADPOOL_ADDRESS.
  Job(const std::string& program, int workers);

  const std::string& address() const { return address_; }
  std::vector<Process>& workers() { return workers_; }

  // Waits until a worker has created the model.
  Model Join(const std::string& name);
  // Throws if a worker has failed.
  void CheckOnWorkers();

 private:
  Process daemon_;
  std::string address_;
  std::vector<Process> workers_;
};

// Prints its heading when it is made, and then a line for each report.
class ProgressTable {
 public:
  explicit ProgressTable(int64_t steps_per_line);

  bool IsDue(int64_t step) const { return step / steps_per_line_ > last_step_ / steps_per_line_; }
  // Requires the metric "loss".
  void Report(const Snapshot& now, double accuracy, int64_t stale);

 private:
  const int64_t steps_per_line_;
  const absl::Time began_ = absl::Now();
  absl::Time last_time_ = began_;
  int64_t last_step_ = 0;
};

// The body of `main`: runs `train`, and prints the test accuracy that it returns.
int RunDemo(double (*train)());

}  // namespace gradpool::examples
