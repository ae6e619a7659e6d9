// Flags that come from a TOML file. Only config_file.cc sees toml++.
#pragma once

#include <string>
#include <vector>

#include "cli/parsing/command.h"

namespace gradpool::cli {

// What the file gives for the flags of `command`, which is one of `commands`.
//
// A key is a flag's name, with dashes or underscores. At the top it serves every command that has
// the flag; in a table such as [serve] it serves that command, and goes first. A key that no
// command has is an error. A relative path starts from the file's folder.
absl::StatusOr<GivenByFlag> ReadConfigFile(const std::string& path, const Command& command,
                                           const std::vector<Command>& commands);

}  // namespace gradpool::cli
