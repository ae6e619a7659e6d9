// `gradpool run`: a server and a job's workers on this machine.
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "absl/time/clock.h"
#include "base/status.h"
#include "base/system/machine.h"
#include "base/system/process.h"
#include "cli/commands/commands.h"
#include "cli/commands/daemon.h"
#include "cli/commands/run_command_worker.h"
#include "cli/commands/server_flags.h"
#include "cli/parsing/flags.h"
#include "wire/network/address.h"

namespace gradpool::cli {
namespace {

constexpr int kTickMilliseconds = 250;
constexpr int kMostWorkers = 10000;

struct RunOptions : ServerFlags {
  int workers = 1;
  int64_t restarts = 0;
  ClientOptions client;
};

struct Rank {
  int number = 0;
  int64_t restarts = 0;  // So far.
  std::unique_ptr<WorkerProcess> process;
};
using StartWorker = std::function<absl::StatusOr<std::unique_ptr<WorkerProcess>>(int rank)>;

// How the workers, and this command, reach the server.
Daemon DaemonFor(const RunOptions& options, const Server& server) {
  wire::Address address = *wire::Address::Parse(server.address());
  // No certificate is for the address that stands for all.
  if (address.host == "0.0.0.0" || address.host == "::") address.host = "localhost";
  const ServerOptions& served = options.server;
  Daemon daemon = {address.ToString(), served.token_file, options.client};
  if (daemon.client.ca_file.empty()) {
    daemon.client.ca_file = served.tls_ca.empty() ? served.tls_cert : served.tls_ca;
  }
  return daemon;
}

// The names are torchrun's, so that one script runs under both.
std::map<std::string, std::string> VariablesFor(int rank, int workers, const Daemon& daemon) {
  std::map<std::string, std::string> variables = {
      {"GRADPOOL_ADDRESS", daemon.address},          {"RANK", std::to_string(rank)},
      {"LOCAL_RANK", std::to_string(rank)},          {"WORLD_SIZE", std::to_string(workers)},
      {"LOCAL_WORLD_SIZE", std::to_string(workers)}, {"PYTHONUNBUFFERED", "1"},
  };
  for (const auto& [variable, path] : {std::pair{"GRADPOOL_TOKEN_FILE", daemon.token_file},
                                       {"GRADPOOL_CA_FILE", daemon.client.ca_file},
                                       {"GRADPOOL_CERT_FILE", daemon.client.cert_file},
                                       {"GRADPOOL_KEY_FILE", daemon.client.key_file}}) {
    if (!path.empty()) variables[variable] = std::filesystem::absolute(path);
  }
  // One that was meant for another daemon would go before the file.
  if (!daemon.token_file.empty()) variables["GRADPOOL_TOKEN"] = "";
  if (std::getenv("OMP_NUM_THREADS") == nullptr) {
    variables["OMP_NUM_THREADS"] = std::to_string(std::max(1, UsableCores() / workers));
  }
  return variables;
}

// A worker that ends before the first step would leave the others waiting for it.
void LowerStartQuorums(const Client& client, int64_t workers) {
  const CallOptions brief = {.timeout = absl::Seconds(1)};
  const absl::StatusOr<ServerInfo> server = client.Info(brief);
  if (!server.ok()) return;
  for (const ModelInfo& info : server->models) {
    // Until they have all pushed, those that are left may be joining still, and would be warned.
    if (info.spec.settings.start_quorum <= workers || info.num_accumulated < workers) continue;
    if (const absl::StatusOr<Model> model = client.JoinModel(info.name, brief); model.ok()) {
      const auto lower = [&](Settings& settings) { settings.start_quorum = workers; };
      model->Reconfigure(lower, brief).IgnoreError();  // The next tick tries again.
    }
  }
}

// Returns whether a new process has taken the place of the one that failed.
bool Restart(Rank& rank, int64_t most_restarts, const StartWorker& start) {
  if (rank.restarts == most_restarts) return false;
  auto process = start(rank.number);
  if (!process.ok()) {
    absl::FPrintF(stderr, "gradpool: %s\n", process.status().message());
    return false;
  }
  absl::FPrintF(stderr, "gradpool: worker %d starts again (%d of %d)\n", rank.number,
                ++rank.restarts, most_restarts);
  rank.process = *std::move(process);
  return true;
}

int Supervise(std::vector<Rank> workers, int64_t most_restarts, const StartWorker& start,
              const Client& client, int signals) {
  const size_t started = workers.size();
  int status = 0;
  bool stopping = false;
  absl::Time next_check = absl::InfinitePast();
  while (!workers.empty()) {
    std::vector<pollfd> watched = {{signals, POLLIN}};
    for (const auto& worker : workers) worker.process->Watch(watched);
    poll(watched.data(), watched.size(), kTickMilliseconds);

    for (signalfd_siginfo received; read(signals, &received, sizeof received) > 0;) {
      const int signal = static_cast<int>(received.ssi_signo);
      if (signal == SIGCHLD) continue;
      for (const auto& worker : workers) worker.process->Signal(stopping ? SIGKILL : signal);
      stopping = true;
    }
    for (Rank& worker : workers) {
      const std::optional<int> ended = worker.process->Update();
      if (!ended || (*ended != 0 && !stopping && Restart(worker, most_restarts, start))) continue;
      if (status == 0) status = *ended;
      worker.process = nullptr;
    }
    std::erase_if(workers, [](const Rank& worker) { return worker.process == nullptr; });
    if (!workers.empty() && workers.size() < started && absl::Now() >= next_check) {
      LowerStartQuorums(client, static_cast<int64_t>(workers.size()));
      next_check = absl::Now() + absl::Milliseconds(kTickMilliseconds);
    }
  }
  return status;
}

// Runs until every worker has ended; one that fails does not stop the others. Returns the exit
// status of the first to fail with no restart left, or 0. SIGINT and SIGTERM are passed on, and a
// second one kills.
absl::StatusOr<int> Run(const RunOptions& options, const std::vector<std::string>& program) {
  // Blocked before any thread starts, so that they arrive only through the descriptor.
  const sigset_t handled = BlockSignals({SIGINT, SIGTERM, SIGCHLD});
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, the workers would leave no status.
  std::signal(SIGPIPE, SIG_IGN);
  AllowAllDescriptors();
  const Descriptor signals(signalfd(-1, &handled, SFD_NONBLOCK | SFD_CLOEXEC));

  GP_ASSIGN_OR_RETURN(Server server, Server::Start(options.server));
  const Daemon daemon = DaemonFor(options, server);
  GP_ASSIGN_OR_RETURN(const Client client, ConnectBriefly(daemon));
  absl::FPrintF(stderr, "gradpool: the server is at %s\n", server.address());
  if (options.server.data_dir.empty() && !options.in_memory) {
    absl::FPrintF(
        stderr,
        "gradpool: it ends with the job and saves nothing; pass --data-dir for checkpoints\n");
  }
  const StartWorker start = [&](int rank) {
    return WorkerProcess::Start(rank, program, VariablesFor(rank, options.workers, daemon));
  };
  std::vector<Rank> workers(options.workers);
  for (int rank = 0; rank < options.workers; ++rank) {
    workers[rank].number = rank;
    GP_ASSIGN_OR_RETURN(workers[rank].process, start(rank));
  }
  const int status =
      Supervise(std::move(workers), options.restarts, start, client, signals.number());
  server.Close();
  if (status == 0) GP_RETURN_IF_ERROR(server.Wait());
  return status;
}

}  // namespace

Command RunCommand() {
  const auto options = std::make_shared<RunOptions>();
  Flag workers = CountFlag("workers", options->workers, 1, kMostWorkers,
                           "How many copies of the command after -- to start");
  workers.letter = 'n';
  Command command = {
      .name = "run",
      .summary = "Start a daemon and a job's workers on this machine",
      .examples = {"gradpool run -n 4 -- python train.py",
                   "gradpool run -n 4 --data-dir checkpoints --timeline job.json -- ./worker"},
      .flags = {std::move(workers),
                CountFlag("restarts", options->restarts, 0,
                          "How often to start each worker again after it fails")},
      .run_program = [options](const auto& program) { return Run(*options, program); }};
  AddServerFlags(command, *options, "none");
  AddCertificateFlags(command, options->client);
  return command;
}

}  // namespace gradpool::cli
