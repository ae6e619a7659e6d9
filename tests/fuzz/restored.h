#pragma once

#include "absl/status/status.h"
#include "checkpoint/contents.h"
#include "spec/placement.h"

namespace gradpool::fuzz {

// Restores each model and accumulator as a server does, and takes a step with it, since a value
// that should have been refused may do its harm only then. Returns the first refusal.
absl::Status RestoreAndTrain(checkpoint::Contents contents, Shard shard);

}  // namespace gradpool::fuzz
