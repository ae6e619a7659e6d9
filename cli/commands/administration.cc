// The subcommands that change a running daemon.
#include <memory>

#include "absl/time/clock.h"
#include "base/status.h"
#include "cli/commands/commands.h"
#include "cli/commands/daemon.h"
#include "cli/parsing/flags.h"

namespace gradpool::cli {
namespace {

constexpr absl::Duration kLongestExit = absl::Seconds(10);

// Whoever stops a daemon may start another on its port next.
void AwaitExit(const Client& client) {
  const absl::Time deadline = absl::Now() + kLongestExit;
  for (; absl::Now() < deadline; absl::SleepFor(absl::Milliseconds(50))) {
    const absl::StatusOr<ServerInfo> info = client.Info({.timeout = absl::Milliseconds(100)});
    if (absl::IsDeadlineExceeded(info.status())) continue;
    // One with no warning is not stopping, so a supervisor has started another.
    if (!info.ok() || info->warnings.empty()) return;
  }
}

}  // namespace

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
  daemon->client.timeout = absl::Hours(1);  // The whole state must reach the disk.
  const auto force = std::make_shared<bool>(false);
  Command command = {.name = "stop",
                     .summary = "Shut a daemon down, with all its shards, and wait for it",
                     .examples = {"gradpool stop", "gradpool stop trainer --token-file token"},
                     .flags = {OnlyOnCommandLine(
                         Switch("force", *force, "Even if its last checkpoint cannot be written"))},
                     .run = [daemon, force]() -> absl::Status {
                       GP_ASSIGN_OR_RETURN(const Client client, ConnectBriefly(*daemon));
                       GP_RETURN_IF_ERROR(*force ? client.ForceStopServer() : client.StopServer());
                       AwaitExit(client);
                       return absl::OkStatus();
                     }};
  AddDaemonFlags(command, *daemon);
  return command;
}

}  // namespace gradpool::cli
