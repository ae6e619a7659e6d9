// For when the system refuses memory that --max-memory would have allowed.
#pragma once

#include <new>

#include "absl/status/status.h"

namespace gradpool {

inline absl::Status OutOfMemory() {
  return absl::ResourceExhaustedError(
      "the system refused the server memory; give it more, or lower --max-memory to what it has");
}

// What `work()` returns, or OutOfMemory() if an allocation in it fails.
template <typename Work>
auto UnlessOutOfMemory(Work work) -> decltype(work()) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return OutOfMemory();
  }
}

}  // namespace gradpool
