#pragma once

#include <cstdint>
#include <functional>

#include "absl/time/time.h"

namespace gradpool {

// Time, and timers. Implementations are thread-safe.
class Clock {
 public:
  using TimerId = uint64_t;

  virtual ~Clock() = default;

  // Never goes back, and has no meaning as a date.
  virtual absl::Time Now() const = 0;

  // Seconds of Unix time. It may jump either way.
  virtual int64_t Date() const = 0;

  // Runs `task` at `when` or soon after, and never inside this call. Tasks must be short.
  virtual TimerId At(absl::Time when, std::function<void()> task) = 0;

  // Does nothing if the task has begun.
  virtual void Cancel(TimerId timer) = 0;
};

// The time of the system's monotonic clock.
absl::Time MonotonicNow();

// Wakes its owner no later than it asked. It may also wake it early, so the owner looks at what is
// due and sets the alarm again. That makes a deadline which keeps moving away cost nothing.
// Not thread-safe.
class Alarm {
 public:
  explicit Alarm(Clock& clock) : clock_(clock) {}
  ~Alarm() { Clear(); }
  Alarm(const Alarm&) = delete;
  Alarm& operator=(const Alarm&) = delete;

  // `ring` runs on the clock's thread, perhaps after the alarm is gone.
  void OnRing(std::function<void()> ring) { ring_ = std::move(ring); }

  void NoLaterThan(absl::Time when);

  // The owner calls this when it is woken, before it sets the alarm again.
  void Clear();

 private:
  Clock& clock_;
  std::function<void()> ring_;
  absl::Time set_for_ = absl::InfiniteFuture();
  Clock::TimerId timer_ = 0;
};

}  // namespace gradpool
