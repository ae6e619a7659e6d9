// The subcommands. To add one, describe it as DeleteCommand does, and list it in commands.cc.
#pragma once

#include <vector>

#include "cli/parsing/command.h"

namespace gradpool::cli {

// In the order of the help, and each with --config added.
std::vector<Command> AllCommands();

Command ServeCommand();
Command RunCommand();
Command StatusCommand();
Command TopCommand();
Command DeleteCommand();
Command StopCommand();
Command CheckpointCommand();
Command RestoreCommand();
Command InspectCommand();
Command ExportCommand();
Command DemoCommand();
Command CompletionCommand();

}  // namespace gradpool::cli
