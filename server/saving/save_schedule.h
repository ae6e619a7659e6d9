// When the next checkpoint that nobody has asked for is due.
#pragma once

#include <algorithm>

#include "absl/time/time.h"

namespace gradpool::server {

// A regular checkpoint is due once in each period. An interim one, as after a model's creation,
// comes between those and does not put them off. Not thread-safe.
class SaveSchedule {
 public:
  explicit SaveSchedule(absl::Duration period) : period_(period) {}

  absl::Time next() const { return std::min(regular_, interim_); }
  bool IsRegularDue(absl::Time now) const { return regular_ <= now; }

  // For a server that begins to serve, or serves again.
  void Start(absl::Time now) {
    rested_ = now;
    regular_ = std::min(regular_, now + period_);
  }

  void WantInterim() { interim_ = rested_; }

  // For a checkpoint that begins, or is left out because nothing has changed.
  void Begin(absl::Time now, bool is_interim) {
    if (!is_interim) regular_ = now + period_;
    interim_ = absl::InfiniteFuture();
  }

  void End(absl::Time began, absl::Duration took) {
    rested_ = began + took * (1 + kRestFactor);
    if (interim_ != absl::InfiniteFuture()) interim_ = rested_;
  }

 private:
  // However many things are being created, their checkpoints take at most a fifth of the time.
  static constexpr int kRestFactor = 4;

  absl::Duration period_;
  absl::Time regular_ = absl::InfiniteFuture();
  absl::Time interim_ = absl::InfiniteFuture();
  absl::Time rested_ = absl::InfinitePast();  // No interim checkpoint is due before.
};

}  // namespace gradpool::server
