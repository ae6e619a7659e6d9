// The subcommands that talk to a running daemon.
#include "base/status.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/daemon.h"
#include "cli/flags.h"
#include "spec/hyperparameters.h"

namespace gradpool::cli {
namespace {

void Print(const ModelInfo& model) {
  absl::PrintF("\nmodel %s: step %d, %s, %d pushes accepted, %d stale\n  %s\n", Quote(model.name),
               model.step,
               model.spec.optimizer ? OptimizerName(model.spec.optimizer->kind) : "no optimizer",
               model.accepted, model.stale, model.waiting_for);
  for (const auto& [name, rows] : model.table_rows) {
    absl::PrintF("  table %s: %d rows\n", Quote(name), rows);
  }
  for (const WorkerInfo& worker : model.workers) {
    absl::PrintF("  worker %s: %s, %d accepted, %d stale, last heard %s ago\n", Quote(worker.name),
                 worker.holds_lease ? "holds a lease" : "no lease", worker.accepted, worker.stale,
                 FormatSeconds(worker.last_heard));
  }
  for (const std::string& warning : model.warnings) absl::PrintF("  warning: %s\n", warning);
}

void Print(const AccumulatorInfo& accumulator) {
  absl::PrintF("\n%saccumulator %s: %s %s, step %d, %d gradients in, %d takes waiting, %d stale\n",
               accumulator.sparse ? "sparse " : "", Quote(accumulator.name),
               DTypeName(accumulator.spec.dtype), ToString(accumulator.spec.shape),
               accumulator.global_step, accumulator.num_accumulated, accumulator.num_waiting,
               accumulator.stale);
}

absl::Status Status(const Daemon& daemon) {
  GP_ASSIGN_OR_RETURN(const Client client, ConnectBriefly(daemon));
  GP_ASSIGN_OR_RETURN(const ServerInfo server, client.Info());
  absl::PrintF("gradpool %s at %s: %s stored and %s in flight, of %s\n", server.version,
               client.address(), FormatBytes(server.memory_stored),
               FormatBytes(server.memory_in_flight), FormatBytes(server.memory_limit));
  for (const ModelInfo& model : server.models) Print(model);
  for (const AccumulatorInfo& accumulator : server.accumulators) Print(accumulator);
  return absl::OkStatus();
}

}  // namespace

Command StatusCommand() {
  const auto daemon = std::make_shared<Daemon>();
  Command command = {.name = "status",
                     .summary = "Show what a daemon holds, and what each step waits for",
                     .examples = {"gradpool status"},
                     .run = [daemon] { return Status(*daemon); }};
  AddDaemonFlags(command, *daemon);
  return command;
}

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
