// What tests on real threads share.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "base/runtime.h"
#include "base/status.h"
#include "base/threads/event.h"
#include "base/threads/system_clock.h"
#include "base/threads/thread_pool.h"

namespace gradpool::test {

// Runs `body(0)` to `body(count - 1)` at once, and waits for them.
inline void OnThreads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
}

// The argument of a callback, for a thread that waits for it.
template <typename T>
class Promise {
 public:
  std::function<void(T)> Setter() {
    return [state = state_](T value) {
      GP_CHECK(!state->value.has_value());
      state->value.emplace(std::move(value));
      state->is_set.Set();
    };
  }

  // An answer that is lost would leave the test's other threads stuck, so this then aborts.
  T Get() {
    GP_CHECK(state_->is_set.WaitFor(absl::Minutes(2)));
    return *std::move(state_->value);
  }

 private:
  struct State {
    Event is_set;
    std::optional<T> value;
  };

  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

class RealRuntime {
 public:
  Runtime runtime() { return {clock_, *pool_, *budget_}; }
  MemoryBudget& budget() { return *budget_; }

  // Ends the threads, and returns the bytes that are still counted.
  uint64_t Finish() {
    clock_.Stop();
    pool_.reset();
    return budget_->usage().stored + budget_->usage().in_flight;
  }

 private:
  const std::shared_ptr<MemoryBudget> budget_ = std::make_shared<MemoryBudget>(uint64_t{1} << 30);
  SystemClock clock_;
  std::unique_ptr<ThreadPool> pool_ = std::make_unique<ThreadPool>(3);
};

}  // namespace gradpool::test
