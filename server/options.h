#pragma once

#include "absl/status/status.h"
#include "gradpool/server.h"

namespace gradpool::server {

// Its messages name the daemon's flags.
absl::Status Validate(const ServerOptions& options);

}  // namespace gradpool::server
