// Flags that come from GRADPOOL_* variables.
#pragma once

#include <string>
#include <vector>

#include "cli/parsing/command.h"

namespace gradpool::cli {

// "GRADPOOL_MAX_MEMORY" for "max-memory".
std::string VariableFor(const std::string& flag);

// What the variables give for the command's flags. An empty variable counts as unset.
GivenByFlag ReadVariables(const Command& command);

// Whether the flag is to be left unset, because the library will read its rival variable.
bool YieldsToRival(const Flag& flag);

// A warning for each variable that looks like a misspelling. Others with the prefix are not ours
// to judge: Kubernetes sets several for a service named gradpool.
std::vector<std::string> FindMisspeltVariables(const std::vector<Command>& commands);

}  // namespace gradpool::cli
