#include <memory>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "cli/commands/commands.h"
#include "cli/commands/daemon.h"
#include "cli/display/status_json.h"
#include "cli/display/status_text.h"
#include "cli/parsing/flags.h"

namespace gradpool::cli {
namespace {

struct StatusOptions {
  Daemon daemon;
  bool json = false;
};

absl::Status Status(const StatusOptions& options) {
  GP_ASSIGN_OR_RETURN(const Client client, ConnectBriefly(options.daemon));
  GP_ASSIGN_OR_RETURN(const ServerInfo server, client.Info());
  absl::PrintF("%s\n", options.json ? StatusJson(client.address(), server)
                                    : absl::StrJoin(StatusLines(client.address(), server), "\n"));
  return absl::OkStatus();
}

}  // namespace

Command StatusCommand() {
  const auto options = std::make_shared<StatusOptions>();
  options->daemon.client.require_all_shards = false;
  Command command = {
      .name = "status",
      .summary = "Show what a daemon holds, and what each step waits for",
      .examples = {"gradpool status", "gradpool status trainer:7411 --json | jq '.models[].step'"},
      .flags = {Switch("json", options->json, "For programs")},
      .run = [options] { return Status(*options); }};
  AddDaemonFlags(command, options->daemon);
  return command;
}

}  // namespace gradpool::cli
