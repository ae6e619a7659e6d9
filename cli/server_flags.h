#pragma once

#include "base/log_options.h"
#include "cli/command.h"
#include "gradpool/server.h"

namespace gradpool::cli {

// Adds a flag for each of the server's options, and those of the log, which take effect as they
// are read. The two must outlive `command`.
void AddServerFlags(Command& command, ServerOptions& server, LogOptions& log);

}  // namespace gradpool::cli
