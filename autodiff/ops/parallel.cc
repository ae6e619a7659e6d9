#include "autodiff/ops/parallel.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <system_error>

#include "autodiff/ops/team.h"
#include "base/status.h"
#include "base/threads/mutex.h"
#include "gradpool/autodiff/threads.h"

namespace gradpool::autodiff {
namespace {

class SharedTeam {
 public:
  static SharedTeam& Instance() {
    // Never destroyed, since an op may be running as the process exits.
    static SharedTeam* team = [] {
      // A child has none of the threads, and the mutex may be held by one of them.
      pthread_atfork(nullptr, nullptr, [] { team = new SharedTeam; });
      return new SharedTeam;
    }();
    return *team;
  }

  int threads() const { return threads_; }

  // Null for one thread. An op that holds it finishes on it, whatever Resize does meanwhile.
  std::shared_ptr<Team> Get() const {
    MutexLock lock(mu_);
    return team_;
  }

  void Resize(int threads) {
    auto team = threads == 1 ? nullptr : std::make_shared<Team>(threads);
    MutexLock lock(mu_);
    team_.swap(team);
    threads_ = threads;
  }

 private:
  std::atomic<int> threads_ = 1;
  mutable Mutex mu_;
  std::shared_ptr<Team> team_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

absl::Status SetThreads(int threads) {
  // OpenBLAS has buffers for a few hundred callers at once, and ends the process beyond that.
  constexpr int kMostThreads = 256;
  if (threads < 1 || threads > kMostThreads) {
    return InvalidArgument("the number of threads is %d, expected 1 to %d", threads, kMostThreads);
  }
  try {
    if (threads != Threads()) SharedTeam::Instance().Resize(threads);
  } catch (const std::system_error& error) {
    return Failure(absl::StatusCode::kResourceExhausted, "cannot start %d threads: %s", threads,
                   error.what());
  }
  return absl::OkStatus();
}

int Threads() { return SharedTeam::Instance().threads(); }

void ParallelFor(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t, int64_t)> body) {
  if (count == 0) return;
  // Several for each thread, so that one that starts late still finds its share.
  constexpr int64_t kRangesToAThread = 4;
  const int threads = Threads();
  const int64_t grain = std::max(kTaskCost / std::max<int64_t>(cost, 1),
                                 (count - 1) / (kRangesToAThread * threads) + 1);
  const auto team = threads > 1 && grain < count ? SharedTeam::Instance().Get() : nullptr;
  if (team == nullptr) return body(0, count);
  team->Run(count, grain, body);
}

}  // namespace gradpool::autodiff
