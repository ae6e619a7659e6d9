#pragma once

#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <memory>

#include "base/threads/executor.h"
#include "base/threads/mutex.h"

namespace gradpool {

// Work on more bytes than this is worth the handover to another thread.
inline constexpr size_t kCheapWorkBytes = size_t{2} << 20;

// Runs tasks one at a time, in order, with no thread of its own. Decisions are made under a mutex
// and queue their arithmetic and callbacks here, which then happen in the order of the decisions
// but outside the lock.
//
// Whoever queues a task must see to a Drain, as StrandLock does. The task may still be waiting when
// that returns, since the thread that is running the queue takes it over. What one task wrote, the
// next sees, so state that only tasks touch needs no mutex. Thread-safe. Create it with
// std::make_shared.
class Strand : public std::enable_shared_from_this<Strand> {
 public:
  explicit Strand(Executor& executor) : executor_(executor) {}

  // A task in which an allocation fails is given up, and `handler` runs in its place. Set it before
  // the first task.
  void OnOutOfMemory(std::function<void()> handler) { on_out_of_memory_ = std::move(handler); }

  // Only queues, so the caller may hold a lock. `bytes` is roughly how much memory the task visits.
  void Queue(std::function<void()> task, size_t bytes = 0);

  // Runs the queue, unless another thread is doing so: cheap tasks here, and from the first costly
  // one on the executor. The caller holds no lock.
  void Drain();

  void Run(std::function<void()> task, size_t bytes = 0) {
    Queue(std::move(task), bytes);
    Drain();
  }

  // For a running task that must wait for something, and should hold no thread meanwhile: no other
  // task follows it until Resume.
  void Suspend();
  // Goes on, with `task` before those that are queued. The caller holds no lock.
  void Resume(std::function<void()> task, size_t bytes);

 private:
  struct Task {
    std::function<void()> run;
    size_t bytes;
  };

  void RunTasks(bool on_executor);

  Executor& executor_;
  std::function<void()> on_out_of_memory_;
  Mutex mu_;  // Innermost.
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mu_);
  bool running_ ABSL_GUARDED_BY(mu_) = false;
  bool suspended_ ABSL_GUARDED_BY(mu_) = false;
};

// Holds a mutex, and drains a strand after releasing it. Where these nest they must have the same
// strand, and the outermost drains. An exception ends the process, since it has left a decision
// half made.
class ABSL_SCOPED_LOCKABLE StrandLock {
 public:
  StrandLock(Mutex& mu, Strand& strand) ABSL_EXCLUSIVE_LOCK_FUNCTION(mu);
  ~StrandLock() ABSL_UNLOCK_FUNCTION();
  StrandLock(const StrandLock&) = delete;
  StrandLock& operator=(const StrandLock&) = delete;

 private:
  Mutex& mu_;
  Strand& strand_;
  const int exceptions_ = std::uncaught_exceptions();
};

}  // namespace gradpool
