// What every call to a server can be told.
#pragma once

#include <functional>
#include <optional>

#include "absl/time/time.h"

namespace gradpool {

// A call that loses its connection is sent again until its timeout, and has the effect of one call.
// It then fails with Unavailable if the server is out of reach, or with DeadlineExceeded and a
// message that says what it was waiting for.
struct CallOptions {
  std::optional<absl::Duration> timeout;  // By default ClientOptions::timeout.
  // Asked about ten times a second while the call waits, on the thread that waits. If it returns
  // true the call fails with Cancelled.
  std::function<bool()> interrupted;
};

}  // namespace gradpool
