// The checks and the defaults of LocalOptions.
#pragma once

#include <memory>

#include "absl/status/status.h"
#include "gradpool/local_steps.h"
#include "gradpool/spec.h"

namespace gradpool::client {

// Requires that the options have `names`.
absl::Status CheckLocal(const ModelSpec& spec, const LocalOptions& options);

// For a worker that keeps its variables in `variables`, which must outlive the result.
std::shared_ptr<LocalVariables> InPlace(NamedTensors& variables);

}  // namespace gradpool::client
