// The C++ contenders. Failures throw.
#pragma once

#include <cstdint>
#include <memory>

#include "bench/rounds/workload.h"

namespace gradpool::bench {

// One worker of a job. That of rank 0 is made before the others, and creates the weights.
class Worker {
 public:
  virtual ~Worker() = default;

  // Does what the next `count` rounds need and must not be timed for.
  virtual void Prepare(int /*count*/) {}
  // Sends the gradient, and returns with the new weights.
  virtual void Round() = 0;
  // Throws unless the weights that it got last are right for so many rounds.
  virtual void Check(int64_t rounds) const = 0;
};

std::unique_ptr<Worker> MakeGradpoolWorker(const Job& job, int rank);

// The floors move the same bytes and do the same arithmetic, with no checks, identities or staging.
// Their servers print "listening on ADDRESS" and never return.
std::unique_ptr<Worker> MakeBareGrpcWorker(const Job& job, int rank);
void ServeBareGrpc(const Job& job);
std::unique_ptr<Worker> MakeBareShmWorker(const Job& job, int rank);
void ServeBareShm(const Job& job);

}  // namespace gradpool::bench
