#pragma once

#include <ctime>
#include <map>
#include <thread>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/threads/clock.h"
#include "base/threads/mutex.h"

namespace gradpool {

// The real clock, with one thread for its timers.
class SystemClock final : public Clock {
 public:
  SystemClock();
  ~SystemClock() override;

  absl::Time Now() const override { return MonotonicNow(); }
  int64_t Date() const override { return std::time(nullptr); }
  TimerId At(absl::Time when, std::function<void()> task) override;
  void Cancel(TimerId timer) override;

  // Waits for a running task. No other will run.
  void Stop();

 private:
  void Run();

  Mutex mu_;
  CondVar wake_;
  std::map<std::pair<absl::Time, TimerId>, std::function<void()>> tasks_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<TimerId, absl::Time> due_ ABSL_GUARDED_BY(mu_);
  TimerId last_id_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Time asleep_until_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::thread thread_;
};

}  // namespace gradpool
