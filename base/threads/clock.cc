#include "base/threads/clock.h"

#include <chrono>

namespace gradpool {

absl::Time MonotonicNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

void Alarm::NoLaterThan(absl::Time when) {
  if (when >= set_for_) return;
  Clear();
  set_for_ = when;
  timer_ = clock_.At(when, ring_);
}

void Alarm::Clear() {
  if (set_for_ != absl::InfiniteFuture()) clock_.Cancel(timer_);
  set_for_ = absl::InfiniteFuture();
}

}  // namespace gradpool
