// How many cores one op may use.
#pragma once

#include "absl/status/status.h"

namespace gradpool::autodiff {

// Spreads each large op over so many threads, the caller's among them. It holds for the whole
// process, and is 1 at first, since workers usually share a machine. The number can change how sums
// round, but never a random draw. Thread-safe. InvalidArgument unless it is from 1 to 1024.
absl::Status SetThreads(int threads);
int Threads();

}  // namespace gradpool::autodiff
