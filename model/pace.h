#pragma once

#include <algorithm>
#include <deque>

#include "absl/time/time.h"

namespace gradpool {

// How fast steps have lately followed each other. Not thread-safe.
class Pace {
 public:
  void Stepped(absl::Time now) {
    if (steps_.size() == kRemembered) steps_.pop_front();
    steps_.push_back(now);
  }

  // 0 once the next step is long overdue.
  double StepsPerSecond(absl::Time now) const {
    if (steps_.size() < 2 || steps_.back() == steps_.front()) return 0;
    const absl::Duration usual = (steps_.back() - steps_.front()) / (std::ssize(steps_) - 1);
    const bool has_stopped = now - steps_.back() > std::max(5 * usual, absl::Seconds(2));
    return has_stopped ? 0 : 1 / absl::ToDoubleSeconds(usual);
  }

 private:
  static constexpr size_t kRemembered = 32;

  std::deque<absl::Time> steps_;
};

}  // namespace gradpool
