// A stop that happens only if its last checkpoint does.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "base/threads/mutex.h"

namespace gradpool::server {

// Calls that the stop interrupts must learn whether to try again or to give up, so their answers
// are held back until that is known. Thread-safe.
class PendingStop {
 public:
  using Release = std::function<void(const absl::Status& answer)>;

  void Begin() {
    MutexLock lock(mu_);
    is_pending_ = true;
  }

  // `answer` is for the calls that are held. If `stops`, it is for all later ones too.
  void End(const absl::Status& answer, bool stops) {
    std::vector<Release> held;
    {
      MutexLock lock(mu_);
      is_pending_ = false;
      if (stops) final_answer_ = answer;
      held.swap(held_);
    }
    for (const Release& release : held) release(answer);
  }

  // For a call that is about to be told to try again. False if it may be; otherwise `release` runs,
  // perhaps at once.
  bool Hold(Release release) {
    absl::Status answer;
    {
      MutexLock lock(mu_);
      if (is_pending_) {
        held_.push_back(std::move(release));
        return true;
      }
      answer = final_answer_;
    }
    if (!answer.ok()) release(answer);
    return !answer.ok();
  }

 private:
  Mutex mu_;
  bool is_pending_ ABSL_GUARDED_BY(mu_) = false;
  absl::Status final_answer_ ABSL_GUARDED_BY(mu_);
  std::vector<Release> held_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool::server
