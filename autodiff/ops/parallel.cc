#include "autodiff/ops/parallel.h"

#include <algorithm>
#include <atomic>
#include <memory>

#include "base/status.h"
#include "base/threads/mutex.h"
#include "base/threads/thread_pool.h"
#include "gradpool/autodiff/threads.h"

namespace gradpool::autodiff {
namespace {

class SharedPool {
 public:
  static SharedPool& Instance() {
    // Never destroyed, since an op may be running as the process exits.
    static auto* const pool = new SharedPool;
    return *pool;
  }

  int threads() const { return threads_; }

  // Null for one thread. An op that holds it finishes on it, whatever Resize does meanwhile.
  std::shared_ptr<ThreadPool> Get() const {
    MutexLock lock(mu_);
    return pool_;
  }

  void Resize(int threads) {
    auto pool = threads == 1 ? nullptr : std::make_shared<ThreadPool>(threads);
    MutexLock lock(mu_);
    pool_.swap(pool);
    threads_ = threads;
  }

 private:
  std::atomic<int> threads_ = 1;
  mutable Mutex mu_;
  std::shared_ptr<ThreadPool> pool_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

absl::Status SetThreads(int threads) {
  constexpr int kMostThreads = 1024;
  if (threads < 1 || threads > kMostThreads) {
    return InvalidArgument("the number of threads is %d, expected 1 to %d", threads, kMostThreads);
  }
  if (threads != Threads()) SharedPool::Instance().Resize(threads);
  return absl::OkStatus();
}

int Threads() { return SharedPool::Instance().threads(); }

void ParallelFor(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t, int64_t)> body) {
  if (count == 0) return;
  // Several for each thread, so that one that starts late still finds its share.
  constexpr int64_t kRangesToAThread = 4;
  const int threads = Threads();
  const int64_t grain = std::max(kTaskCost / std::max<int64_t>(cost, 1),
                                 (count - 1) / (kRangesToAThread * threads) + 1);
  const auto pool = threads > 1 && grain < count ? SharedPool::Instance().Get() : nullptr;
  if (pool == nullptr) return body(0, count);
  pool->ParallelFor(count, grain, body);
}

}  // namespace gradpool::autodiff
