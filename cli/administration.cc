// The subcommands that change a running daemon.
#include <memory>
#include <utility>

#include "absl/time/clock.h"
#include "base/status.h"
#include "cli/commands.h"
#include "cli/daemon.h"
#include "cli/flags.h"

namespace gradpool::cli {
namespace {

// A daemon answers until its last checkpoint is written, and whoever stops it may copy that next.
void AwaitExit(const Client& client) {
  for (bool was_stopping = false;; absl::SleepFor(absl::Milliseconds(50))) {
    const absl::StatusOr<ServerInfo> info = client.Info({.timeout = absl::Milliseconds(100)});
    if (absl::IsDeadlineExceeded(info.status())) continue;
    if (!info.ok()) return;
    // If it was stopping and no longer is, a supervisor has started another.
    const bool is_stopping = !info->warnings.empty();
    if (std::exchange(was_stopping, is_stopping) && !is_stopping) return;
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
  Command command = {.name = "stop",
                     .summary = "Shut a daemon down, with all its shards, and wait for it",
                     .examples = {"gradpool stop", "gradpool stop trainer --token-file token"},
                     .run = [daemon]() -> absl::Status {
                       GP_ASSIGN_OR_RETURN(const Client client, ConnectBriefly(*daemon));
                       GP_RETURN_IF_ERROR(client.StopServer());
                       AwaitExit(client);
                       return absl::OkStatus();
                     }};
  AddDaemonFlags(command, *daemon);
  return command;
}

}  // namespace gradpool::cli
