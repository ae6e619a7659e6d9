#pragma once

#include <algorithm>
#include <deque>

#include "absl/time/time.h"
#include "base/members.h"

namespace gradpool {

// How fast steps have lately followed each other. Not thread-safe.
class Pace {
 public:
  void Stepped(absl::Time now) {
    if (IsOverdue(now)) steps_.clear();  // Or the pause would count for many steps to come.
    if (steps_.size() == kRemembered) steps_.pop_front();
    steps_.push_back(now);
  }

  // 0 once the next step is long overdue.
  double StepsPerSecond(absl::Time now) const {
    if (steps_.size() < 2 || steps_.back() == steps_.front() || IsOverdue(now)) return 0;
    return 1 / absl::ToDoubleSeconds(Usual());
  }

  GP_MEMBERS(steps)

 private:
  static constexpr size_t kRemembered = 32;

  absl::Duration Usual() const {
    return (steps_.back() - steps_.front()) / (std::ssize(steps_) - 1);
  }

  bool IsOverdue(absl::Time now) const {
    return steps_.size() >= 2 && now - steps_.back() > std::max(5 * Usual(), absl::Seconds(2));
  }

  std::deque<absl::Time> steps_;
};

}  // namespace gradpool
