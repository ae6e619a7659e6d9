#include "base/threads/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>

namespace gradpool {

ThreadPool::ThreadPool(int threads) : size_(std::max(threads, 1)) {
  for (size_t i = 0; i < size_; ++i) threads_.emplace_back([this] { Work(); });
}

ThreadPool::~ThreadPool() {
  {
    MutexLock lock(mu_);
    stopping_ = true;
  }
  wake_.NotifyAll();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::Post(std::function<void()> task) {
  {
    MutexLock lock(mu_);
    tasks_.push_back(std::move(task));
  }
  wake_.NotifyOne();
}

void ThreadPool::ParallelFor(size_t count, size_t grain,
                             absl::FunctionRef<void(size_t, size_t)> body) {
  const size_t ranges = (count + grain - 1) / grain;
  if (ranges <= 1 || size_ == 1) return Executor::ParallelFor(count, grain, body);

  // Shared, because a helper may start after this call has returned. It then finds no range
  // left, and never touches `body`.
  struct Progress {
    std::atomic<size_t> claimed = 0;
    std::atomic<size_t> finished = 0;
    std::atomic<bool> is_out_of_memory = false;
  };
  const auto progress = std::make_shared<Progress>();
  const auto help = [=] {
    for (size_t range = progress->claimed++; range < ranges; range = progress->claimed++) {
      try {
        body(range * grain, std::min(count, (range + 1) * grain));
      } catch (const std::bad_alloc&) {
        progress->is_out_of_memory = true;
      }
      if (++progress->finished == ranges) progress->finished.notify_one();
    }
  };
  for (size_t i = 1; i < std::min(ranges, size_); ++i) Post(help);
  help();
  for (size_t seen = progress->finished; seen < ranges; seen = progress->finished) {
    progress->finished.wait(seen);
  }
  if (progress->is_out_of_memory) throw std::bad_alloc();
}

void ThreadPool::Work() {
  while (true) {
    std::function<void()> task;
    {
      MutexLock lock(mu_);
      while (tasks_.empty() && !stopping_) wake_.Wait(mu_);
      if (tasks_.empty()) return;
      task = std::move(tasks_.front());
      tasks_.pop_front();
    }
    task();
  }
}

}  // namespace gradpool
