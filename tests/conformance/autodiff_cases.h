#pragma once

#include "absl/status/status.h"
#include "nlohmann/json_fwd.hpp"

namespace gradpool::conformance {

// Runs one case of autodiff.json eagerly, and then traced: with known shapes, with unknown
// dimensions, and with unknown ranks. Each graph is serialised and loaded again before it runs. A
// failure says which run differed, and where.
absl::Status RunAutodiffCase(const nlohmann::json& one_case);

}  // namespace gradpool::conformance
