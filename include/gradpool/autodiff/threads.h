// How many cores one op may use.
#pragma once

#include "absl/status/status.h"

namespace gradpool::autodiff {

// Spreads each large op over so many threads, the caller's among them. It holds for the whole
// process, and is 1 at first and in the child of a fork. While one op has the other threads, any
// other runs on its caller's alone. They spin for half a millisecond before they sleep.
//
// The number can change how sums round, but never a random draw. Thread-safe. InvalidArgument
// unless it is from 1 to 256, and ResourceExhausted, with no change, if the threads cannot start.
absl::Status SetThreads(int threads);
int Threads();

}  // namespace gradpool::autodiff
