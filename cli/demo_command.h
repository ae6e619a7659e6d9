// `gradpool demo`: a small training job that needs no files.
#pragma once

#include "absl/status/status.h"

namespace gradpool::cli {

// Four workers teach a network to tell two spirals apart, and one of them quits halfway. The last
// line that it prints is "test accuracy 0.9xxx".
absl::Status Demo();

}  // namespace gradpool::cli
