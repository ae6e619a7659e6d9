// What a daemon holds, for programs. docs/daemon.md states the shape; keys may only be added.
#pragma once

#include <string>

#include "gradpool/results.h"

namespace gradpool::cli {

std::string StatusJson(const std::string& address, const ServerInfo& server);

}  // namespace gradpool::cli
