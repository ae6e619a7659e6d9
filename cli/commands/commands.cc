#include "cli/commands/commands.h"

namespace gradpool::cli {

std::vector<Command> AllCommands() {
  std::vector<Command> commands = {
      ServeCommand(),       //
      RunCommand(),         //
      StatusCommand(),      //
      TopCommand(),         //
      DeleteCommand(),      //
      StopCommand(),        //
      CheckpointCommand(),  //
      RestoreCommand(),     //
      InspectCommand(),     //
      ExportCommand(),      //
      DemoCommand(),        //
      CompletionCommand(),  //
  };
  for (Command& command : commands) {
    if (!command.has_settings()) continue;
    // The file is read before any flag is, so nothing is left to do here.
    command.flags.push_back({"config", "FILE", "A TOML file with values for these flags",
                             [](const std::string&) { return absl::OkStatus(); },
                             Flag::Kind::kFile});
  }
  return commands;
}

}  // namespace gradpool::cli
