// Handles to conditional accumulators on a server.
#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "gradpool/call_options.h"
#include "gradpool/results.h"

namespace gradpool {

namespace client {
struct Handle;
}

// A named sum of gradients of type G, with a global step. Thread-safe; copies are the same handle.
template <typename G>
class BasicAccumulator {
 public:
  const std::string& name() const;
  // Whether opening it created it.
  bool created() const;

  // Adds `gradient` and returns true, or drops it and returns false if `local_step` is behind the
  // global step. A gradient that does not fit is InvalidArgument, and changes nothing.
  absl::StatusOr<bool> Apply(const G& gradient, int64_t local_step,
                             const CallOptions& options = {}) const;

  // Waits, behind earlier takes, until `num_required` gradients are in. Then returns the mean or
  // sum of all that are in, empties the accumulator and advances the step. The sparse mean divides
  // each row by the number of gradients that named it.
  //
  // A take that times out or is interrupted loses nothing. Should the server have served it all the
  // same, this client's next take of the same `num_required`, within a minute, gets that result.
  absl::StatusOr<G> Take(int64_t num_required, const CallOptions& options = {}) const;
  std::future<absl::StatusOr<G>> TakeAsync(int64_t num_required,
                                           const CallOptions& options = {}) const;

  // Keeps the sum and the waiting takes.
  absl::Status SetGlobalStep(int64_t step, const CallOptions& options = {}) const;

  absl::StatusOr<AccumulatorInfo> Info(const CallOptions& options = {}) const;

 private:
  friend class Client;
  explicit BasicAccumulator(std::shared_ptr<client::Handle> handle);
  std::shared_ptr<client::Handle> handle_;
};

using Accumulator = BasicAccumulator<Tensor>;
using SparseAccumulator = BasicAccumulator<IndexedSlices>;

extern template class BasicAccumulator<Tensor>;
extern template class BasicAccumulator<IndexedSlices>;

}  // namespace gradpool
