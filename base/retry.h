// Failures that a client should meet by sending the same call again.
#pragma once

#include "absl/status/status.h"
#include "absl/strings/cord.h"

namespace gradpool {

inline constexpr char kRetryMark[] = "gradpool/retry";

inline absl::Status Retryable(absl::Status status) {
  status.SetPayload(kRetryMark, absl::Cord());
  return status;
}

inline bool IsRetryable(const absl::Status& status) {
  return status.GetPayload(kRetryMark).has_value();
}

}  // namespace gradpool
