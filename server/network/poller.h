#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "base/system/descriptor.h"
#include "base/threads/mutex.h"

namespace gradpool {

// A fixed number of threads that wait for any number of sockets. Thread-safe.
class Poller {
 public:
  static absl::StatusOr<std::unique_ptr<Poller>> Start(int threads);
  ~Poller();

  // Runs `task` once, on one of the threads, when the socket has one of poll's `events` or is
  // closed, or perhaps sooner. A socket has one task at a time. False if it cannot be watched.
  bool WhenReady(const Descriptor& socket, short events, std::function<void()> task);
  // Call it before closing a socket. Its task may have begun already.
  void Forget(const Descriptor& socket);

 private:
  Poller() = default;
  void Work();

  Descriptor events_;
  Descriptor stop_;
  std::vector<std::thread> threads_;
  Mutex mu_;
  absl::flat_hash_map<int, std::function<void()>> tasks_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool
