// The cases that are run through a server. Each returns OK, or the first thing that differs.
#pragma once

#include "absl/status/status.h"
#include "gradpool/client.h"
#include "nlohmann/json_fwd.hpp"

namespace gradpool::conformance {

// These create `name` on the server, and leave it there.
absl::Status RunAccumulatorCase(const nlohmann::json& one_case, const Client& client,
                                const std::string& name);
absl::Status RunOptimizerCase(const nlohmann::json& one_case, const Client& client,
                              const std::string& name);

}  // namespace gradpool::conformance
