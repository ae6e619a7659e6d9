#pragma once

#include <functional>

#include "base/runtime.h"
#include "gradpool/server.h"
#include "server/registry.h"

namespace gradpool::server {

// What every call to one server shares. It outlives them all.
struct Host {
  const ServerOptions options;
  const Runtime runtime;
  const std::function<void()> request_stop;
  Registry registry{runtime.clock};
};

inline absl::Status ShuttingDown() { return absl::UnavailableError("the server is shutting down"); }

}  // namespace gradpool::server
