#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace gradpool::autodiff {

// Threads that share one loop at a time. An op can take less time than waking a thread does, so
// unlike a ThreadPool's these stay awake for a moment after each loop. And each begins with the
// same part of every loop, whose elements the last op has often left in its core's cache.
class Team {
 public:
  using Body = absl::FunctionRef<void(int64_t begin, int64_t end)>;

  // The caller of Run is one of `threads`. Throws std::system_error if the others cannot start.
  explicit Team(int threads);
  ~Team();

  // Calls `body` for each `grain` of [0, count), all on this thread if the team is busy. It may
  // throw only std::bad_alloc. Thread-safe.
  void Run(int64_t count, int64_t grain, Body body);

 private:
  class Loop;

  void Help(int member);
  void Stop();

  const int size_;
  std::atomic<bool> is_busy_ = false;
  std::atomic<bool> is_stopping_ = false;
  std::atomic<int> calls_ = 0;  // Changes whenever there is something for the helpers to see.
  std::atomic<Loop*> loop_ = nullptr;
  std::atomic<int> visitors_ = 0;  // The helpers that may be using `loop_`.
  std::vector<std::thread> helpers_;
};

}  // namespace gradpool::autodiff
