// The flags of a daemon, which `serve` and `run` share.
#pragma once

#include "base/text/log_options.h"
#include "cli/parsing/command.h"
#include "gradpool/server.h"

namespace gradpool::cli {

struct ServerFlags {
  ServerOptions server;
  bool in_memory = false;  // Never together with a data folder.
  LogOptions log;          // Put into effect as it is read.
};

// `values` must outlive `command`. Its address is the default one.
void AddServerFlags(Command& command, ServerFlags& values, const char* default_data_dir);

}  // namespace gradpool::cli
