#include "base/threads/system_clock.h"

namespace gradpool {

SystemClock::SystemClock() : thread_([this] { Run(); }) {}

SystemClock::~SystemClock() { Stop(); }

Clock::TimerId SystemClock::At(absl::Time when, std::function<void()> task) {
  MutexLock lock(mu_);
  const TimerId id = ++last_id_;
  tasks_.emplace(std::pair(when, id), std::move(task));
  due_.emplace(id, when);
  if (when < asleep_until_) wake_.NotifyOne();
  return id;
}

void SystemClock::Cancel(TimerId timer) {
  decltype(tasks_)::node_type task;  // Destroyed after the lock is released.
  MutexLock lock(mu_);
  if (const auto due = due_.extract(timer)) task = tasks_.extract({due.mapped(), timer});
}

void SystemClock::Stop() {
  {
    MutexLock lock(mu_);
    stopping_ = true;
  }
  wake_.NotifyOne();
  if (thread_.joinable()) thread_.join();
}

void SystemClock::Run() {
  while (true) {
    decltype(tasks_)::node_type task;
    {
      MutexLock lock(mu_);
      while (!stopping_) {
        asleep_until_ = tasks_.empty() ? absl::InfiniteFuture() : tasks_.begin()->first.first;
        if (asleep_until_ <= Now()) break;
        wake_.WaitFor(mu_, asleep_until_ - Now());
      }
      if (stopping_) return;
      task = tasks_.extract(tasks_.begin());
      due_.erase(task.key().second);
    }
    task.mapped()();
  }
}

}  // namespace gradpool
