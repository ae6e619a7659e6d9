// The subcommands that talk to a running daemon.
#include "base/status.h"
#include "base/text.h"
#include "cli/commands.h"
#include "gradpool/client.h"
#include "spec/hyperparameters.h"

namespace gradpool::cli {
namespace {

// A person is waiting, so a daemon that is not there is reported soon.
absl::StatusOr<Client> ConnectBriefly(const std::string& address) {
  return Connect(address, {.timeout = absl::Seconds(10)}, {.timeout = absl::Seconds(2)});
}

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

}  // namespace

absl::Status Status(const std::string& address) {
  GP_ASSIGN_OR_RETURN(const Client client, ConnectBriefly(address));
  GP_ASSIGN_OR_RETURN(const ServerInfo server, client.Info());
  absl::PrintF("gradpool %s at %s: %s stored and %s in flight, of %s\n", server.version,
               client.address(), FormatBytes(server.memory_stored),
               FormatBytes(server.memory_in_flight), FormatBytes(server.memory_limit));
  for (const ModelInfo& model : server.models) Print(model);
  for (const AccumulatorInfo& accumulator : server.accumulators) Print(accumulator);
  return absl::OkStatus();
}

absl::Status Delete(const std::string& address, const std::string& name) {
  GP_ASSIGN_OR_RETURN(const Client client, ConnectBriefly(address));
  return client.Delete(name);
}

absl::Status Stop(const std::string& address) {
  GP_ASSIGN_OR_RETURN(const Client client, ConnectBriefly(address));
  return client.StopServer();
}

}  // namespace gradpool::cli
