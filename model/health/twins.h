// Notices workers that train on the same data, by the digests of their gradients.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/strings/str_format.h"
#include "base/members.h"
#include "base/text/text.h"

namespace gradpool {

// Not thread-safe.
class Twins {
 public:
  // Of the steps in which several pushes had a digest, so many in a row must have had twins.
  static constexpr int64_t kStreak = 9;

  // Returns whether this is the push that completes the streak.
  bool Hear(const std::string& worker, uint64_t digest) {
    if (digest == 0 || has_twins_) return false;
    const auto [first, is_new] = senders_.emplace(digest, worker);
    has_twins_ = !is_new && first->second != worker;
    if (!has_twins_ || ++streak_ != kStreak) return false;
    warning_ = absl::StrFormat(
        "workers %s and %s keep pushing identical gradients, so they seem to train on the same "
        "data. Unless that is meant, share the data out with a gradpool loader",
        Quote(first->second), Quote(worker));
    return true;
  }

  void EndStep() {
    if (senders_.size() > 1 && !has_twins_) *this = {};
    senders_.clear();
    has_twins_ = false;
  }

  // Empty unless there is such a streak.
  const std::string& warning() const { return warning_; }

  GP_MEMBERS(senders, has_twins, streak, warning)

 private:
  std::map<uint64_t, std::string> senders_;  // Of this step, by digest.
  bool has_twins_ = false;
  int64_t streak_ = 0;
  std::string warning_;
};

}  // namespace gradpool
