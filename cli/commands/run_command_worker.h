// A child process of `gradpool run`.
#pragma once

#include <poll.h>
#include <sys/types.h>

#include <array>
#include <cstdio>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace gradpool::cli {

// It has a process group of its own, and dies with the thread that started it.
class WorkerProcess {
 public:
  // Its environment is this process's, with `variables` added. Its lines get "[rank] " in front.
  static absl::StatusOr<std::unique_ptr<WorkerProcess>> Start(
      int rank, std::vector<std::string> command, std::map<std::string, std::string> variables);

  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;
  ~WorkerProcess();

  // Adds what to wait on for more output.
  void Watch(std::vector<pollfd>& watched) const;

  // Passes on the output that has come. Once the process has ended, says so if it failed, and
  // returns its status as a shell would. Must not be called again after that.
  std::optional<int> Update();

  void Signal(int signal) const;

 private:
  struct Output {
    FILE* sink;
    int pipe = -1;
    std::string partial_line;
  };

  explicit WorkerProcess(int rank) : rank_(rank) {}
  void Relay(Output& output, bool is_last) const;

  const int rank_;
  pid_t pid_ = 0;  // 0 unless it is still to be reaped.
  std::array<Output, 2> outputs_ = {{{stdout}, {stderr}}};
};

}  // namespace gradpool::cli
