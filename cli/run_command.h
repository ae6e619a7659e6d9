// `gradpool run`: a server and a job's workers on this machine.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradpool/server.h"

namespace gradpool::cli {

struct RunOptions {
  int workers = 1;
  std::vector<std::string> command;
  ServerOptions server;
};

// Runs until every worker has ended; one that fails does not stop the others. Returns the exit
// status of the first to fail, or 0. SIGINT and SIGTERM are passed on, and a second one kills.
absl::StatusOr<int> Run(const RunOptions& options);

}  // namespace gradpool::cli
