// The subcommands that change a running daemon.
#include <memory>

#include "base/status.h"
#include "cli/commands.h"
#include "cli/daemon.h"
#include "cli/flags.h"

namespace gradpool::cli {

Command DeleteCommand() {
  struct Options {
    std::string name;
    Daemon daemon;
  };
  const auto options = std::make_shared<Options>();
  Command command = {.name = "delete",
                     .summary = "Delete a model or an accumulator",
                     .examples = {"gradpool delete resnet", "gradpool delete resnet trainer:7411"},
                     .flags = {Argument(TextFlag("name", "NAME", options->name, "What to delete"))},
                     .run = [options]() -> absl::Status {
                       GP_ASSIGN_OR_RETURN(const Client client, ConnectBriefly(options->daemon));
                       return client.Delete(options->name);
                     }};
  AddDaemonFlags(command, options->daemon);
  return command;
}

Command StopCommand() {
  const auto daemon = std::make_shared<Daemon>();
  daemon->client.require_all_shards = false;
  Command command = {.name = "stop",
                     .summary = "Shut a daemon down, with all its shards",
                     .examples = {"gradpool stop", "gradpool stop trainer --token-file token"},
                     .run = [daemon]() -> absl::Status {
                       GP_ASSIGN_OR_RETURN(const Client client, ConnectBriefly(*daemon));
                       return client.StopServer();
                     }};
  AddDaemonFlags(command, *daemon);
  return command;
}

}  // namespace gradpool::cli
