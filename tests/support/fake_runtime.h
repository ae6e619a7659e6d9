// A world for accumulators and models in which nothing happens until the test says so.
// None of it is thread-safe.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <utility>

#include "base/runtime.h"

namespace gradpool::test {

class FakeClock final : public Clock {
 public:
  absl::Time Now() const override { return now_; }

  int64_t Date() const override { return absl::ToUnixSeconds(now_); }

  TimerId At(absl::Time when, std::function<void()> task) override {
    timers_.emplace(std::pair(when, ++last_id_), std::move(task));
    return last_id_;
  }

  void Cancel(TimerId timer) override {
    std::erase_if(timers_, [&](const auto& entry) { return entry.first.second == timer; });
  }

  // Runs each timer that falls due on the way, at its own time.
  void Advance(absl::Duration by) {
    const absl::Time end = now_ + by;
    while (!timers_.empty() && timers_.begin()->first.first <= end) {
      const auto timer = timers_.extract(timers_.begin());
      now_ = std::max(now_, timer.key().first);
      timer.mapped()();
    }
    now_ = end;
  }

  size_t num_timers() const { return timers_.size(); }

 private:
  absl::Time now_ = absl::UnixEpoch() + absl::Hours(1);
  std::map<std::pair<absl::Time, TimerId>, std::function<void()>> timers_;
  TimerId last_id_ = 0;
};

class DeferredExecutor final : public Executor {
 public:
  void Post(std::function<void()> task) override { tasks_.push_back(std::move(task)); }

  // Includes the tasks that these tasks post.
  void RunAll() {
    while (!tasks_.empty()) RunOne();
  }

  void RunOne() {
    if (tasks_.empty()) return;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    task();
  }

  bool is_idle() const { return tasks_.empty(); }

 private:
  std::deque<std::function<void()>> tasks_;
};

struct FakeRuntime {
  Runtime runtime() { return {clock, executor, *budget}; }

  // Takes the room for readers' old versions, all but `bytes` of it.
  Charge LendAllBut(uint64_t bytes) const {
    uint64_t room = 0;
    for (uint64_t more = budget->usage().limit; more > 0; more /= 2) {
      if (budget->TryLend(room + more)) room += more;
    }
    return budget->TryLend(room - bytes).value_or(Charge());
  }

  std::shared_ptr<MemoryBudget> budget = std::make_shared<MemoryBudget>(uint64_t{1} << 30);
  FakeClock clock;
  DeferredExecutor executor;
};

}  // namespace gradpool::test
