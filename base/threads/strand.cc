#include "base/threads/strand.h"

#include "base/memory/out_of_memory.h"
#include "base/text/log.h"

namespace gradpool {
namespace {

// A thread that only came to drain has other work to go back to.
constexpr int kMostTasksInPassing = 64;

thread_local int locks_held = 0;

}  // namespace

void Strand::Queue(std::function<void()> task, size_t bytes) {
  MutexLock lock(mu_);
  tasks_.push_back({std::move(task), bytes});
}

void Strand::Drain() {
  {
    MutexLock lock(mu_);
    if (running_ || suspended_ || tasks_.empty()) return;
    running_ = true;
  }
  // A task may destroy the strand's owner.
  shared_from_this()->RunTasks(/*on_executor=*/false);
}

void Strand::Suspend() {
  MutexLock lock(mu_);
  suspended_ = true;
}

void Strand::Resume(std::function<void()> task, size_t bytes) {
  {
    MutexLock lock(mu_);
    tasks_.push_front({std::move(task), bytes});
    suspended_ = false;
  }
  Drain();
}

void Strand::RunTasks(bool on_executor) {
  for (int64_t done = 0;; ++done) {
    std::function<void()> task;
    {
      MutexLock lock(mu_);
      if (suspended_ || tasks_.empty()) {
        running_ = false;
        return;
      }
      const bool too_much = tasks_.front().bytes > kCheapWorkBytes || done == kMostTasksInPassing;
      if (too_much && !on_executor) break;
      task = std::move(tasks_.front().run);
      tasks_.pop_front();
    }
    try {
      task();
    } catch (const std::bad_alloc&) {
      Log(LogLevel::kError, std::string(OutOfMemory().message()));
      if (on_out_of_memory_) on_out_of_memory_();
    }
  }
  executor_.Post([self = shared_from_this()] { self->RunTasks(/*on_executor=*/true); });
}

StrandLock::StrandLock(Mutex& mu, Strand& strand) : mu_(mu), strand_(strand) {
  mu_.Lock();
  ++locks_held;
}

StrandLock::~StrandLock() {
  if (std::uncaught_exceptions() > exceptions_) std::terminate();
  mu_.Unlock();
  if (--locks_held == 0) strand_.Drain();
}

}  // namespace gradpool
