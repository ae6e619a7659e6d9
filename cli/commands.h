// What each subcommand does, once its arguments have been parsed. Only cli.cc sees the parser,
// which is slow to compile.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "gradpool/server.h"

namespace gradpool::cli {

// Runs until SIGTERM, SIGINT or a client's request to stop.
absl::Status Serve(const ServerOptions& options);

// An empty address is the default one.
absl::Status Status(const std::string& address);
absl::Status Delete(const std::string& address, const std::string& name);
absl::Status Stop(const std::string& address);

}  // namespace gradpool::cli
