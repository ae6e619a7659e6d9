#pragma once

#include "base/threads/clock.h"
#include "base/threads/mutex.h"

namespace gradpool {

// Something that happens once, though any number of threads may say so.
class Event {
 public:
  void Set() {
    MutexLock lock(mu_);
    is_set_ = true;
    changed_.NotifyAll();
  }

  // Whether it has happened by the end of the timeout.
  bool WaitFor(absl::Duration timeout) {
    const absl::Time deadline = MonotonicNow() + timeout;
    MutexLock lock(mu_);
    while (!is_set_ && MonotonicNow() < deadline) changed_.WaitFor(mu_, deadline - MonotonicNow());
    return is_set_;
  }

 private:
  Mutex mu_;
  CondVar changed_;
  bool is_set_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace gradpool
