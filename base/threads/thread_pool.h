#pragma once

#include <deque>
#include <thread>
#include <vector>

#include "base/threads/executor.h"
#include "base/threads/mutex.h"

namespace gradpool {

// A fixed number of threads. Destruction runs the tasks that are left.
class ThreadPool final : public Executor {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool() override;

  void Post(std::function<void()> task) override;
  void ParallelFor(size_t count, size_t grain,
                   absl::FunctionRef<void(size_t, size_t)> body) override;

 private:
  void Work();

  const size_t size_;
  Mutex mu_;
  CondVar wake_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mu_);
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace gradpool
