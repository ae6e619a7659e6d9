// Batches for a worker whose pushes bring it none.
#pragma once

#include <atomic>
#include <future>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "gradpool/call_options.h"
#include "gradpool/results.h"

namespace gradpool::client {

struct Handle;

// Asks on another thread, so that training does not wait for the network. The call also gives the
// worker a lease, and shows that it still uses the batches that it holds.
//
// A request replaces what the server knows of a worker's batches. So Await must come before any
// other request for batches, and before a batch is released. Not thread-safe.
class Restock {
 public:
  // The handle must outlive it.
  explicit Restock(Handle& handle) : handle_(handle) {}
  ~Restock() { Cancel(); }

  // Asks for enough for so many steps. Requires that it is idle.
  void Begin(const Bookmark& held, int64_t steps);
  bool is_idle() const;
  absl::Time began() const { return began_; }

  absl::Status Await(const CallOptions& options);
  void Cancel();

 private:
  Handle& handle_;
  absl::Time began_ = absl::InfinitePast();
  std::atomic<bool> is_cancelled_ = false;
  std::future<absl::Status> done_;
};

}  // namespace gradpool::client
