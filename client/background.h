// Calls that go on while their worker trains.
#pragma once

#include <algorithm>
#include <atomic>
#include <future>

#include "absl/status/status.h"
#include "base/threads/clock.h"
#include "gradpool/call_options.h"

namespace gradpool::client {

// Such a call has no timeout to speak of. Whoever waits for it has one.
inline CallOptions InBackground(const std::atomic<bool>& is_cancelled) {
  return {absl::Hours(24 * 30), [&is_cancelled] { return is_cancelled.load(); }};
}

template <typename T>
bool IsReady(const std::future<T>& future, absl::Duration within = absl::ZeroDuration()) {
  return future.wait_for(absl::ToChronoMicroseconds(within)) == std::future_status::ready;
}

// Fails with Cancelled or DeadlineExceeded, and the call then goes on.
template <typename T>
absl::Status AwaitReady(const std::future<T>& future, const CallOptions& options,
                        absl::Duration default_timeout) {
  const absl::Time deadline = MonotonicNow() + options.timeout.value_or(default_timeout);
  while (!IsReady(future, std::min(absl::Milliseconds(100), deadline - MonotonicNow()))) {
    if (options.interrupted && options.interrupted())
      return absl::CancelledError("the call was interrupted");
    if (MonotonicNow() >= deadline) return absl::DeadlineExceededError("timed out");
  }
  return absl::OkStatus();
}

}  // namespace gradpool::client
