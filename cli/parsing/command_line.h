// The command line and the help. Only command_line.cc sees CLI11, which is slow to compile.
#pragma once

#include <string>
#include <vector>

#include "cli/parsing/command.h"

namespace gradpool::cli {

struct CommandLine {
  std::string help;  // If it was asked for, and then the rest is empty.
  GivenByFlag given;
  std::vector<std::string> program;  // For Command::run_program.
};

// `words` are those after the command's name.
absl::StatusOr<CommandLine> ParseCommandLine(const Command& command,
                                             std::vector<std::string> words);

// The help of the program as a whole.
std::string Overview(const std::vector<Command>& commands);

}  // namespace gradpool::cli
