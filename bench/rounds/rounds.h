// A round: every worker sends a gradient of ones, the server subtracts their sum from the weights,
// and every worker gets the weights back. Each party is a process. Failures throw.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace gradpool::bench {

struct Job {
  int workers;
  int64_t floats;
  int rounds;
};

// Times `job.rounds` calls of `round`, which returns a weight, and checks that weight each time.
// Returns the median in milliseconds.
double TimeRounds(const Job& job, const std::function<float()>& round);

double RunGradpoolWorker(const Job& job, const std::string& address);

// The floor: the same bytes over bare gRPC, and the sum, with no checks, identities or staging.
// The server prints "listening on HOST:PORT" and never returns.
void RunFloorServer(const Job& job);
double RunFloorWorker(const Job& job, const std::string& address);

}  // namespace gradpool::bench
