#include <pthread.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "base/machine.h"
#include "base/status.h"
#include "cli/commands.h"
#include "cli/server_flags.h"
#include "wire/channel.h"

namespace gradpool::cli {
namespace {

// Runs until SIGTERM, SIGINT or a client's request to stop.
absl::Status Serve(const ServerOptions& options) {
  // Blocked before any thread starts, so that they all inherit that and only sigwait sees them.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  // Whoever started the daemon may close its output.
  std::signal(SIGPIPE, SIG_IGN);
  AllowAllDescriptors();
  wire::BoundReadBuffers();
  // Debian's Abseil checks the order of gRPC's locks, at a twentieth of a small call's time.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);

  GP_ASSIGN_OR_RETURN(Server server, Server::Start(options));
  if (options.data_dir.empty()) {
    Announce("there is no --data-dir, so models live in memory and nothing is saved");
  }
  if (options.token_file.empty() && std::getenv("GRADPOOL_TOKEN") != nullptr) {
    Announce(
        "GRADPOOL_TOKEN is only for clients; with no --token-file this daemon asks for no token");
  }
  std::printf("listening on %s\n", server.address().c_str());
  std::fflush(stdout);

  std::thread watcher([&] {
    int received = 0;
    sigwait(&signals, &received);
    server.Close();
  });
  absl::Status status = server.Wait();
  // If a client stopped it, the watcher still waits.
  pthread_kill(watcher.native_handle(), SIGINT);
  watcher.join();
  return status;
}

}  // namespace

Command ServeCommand() {
  struct Options {
    ServerOptions server = {.listen = "127.0.0.1:7411"};
    LogOptions log;
  };
  const auto options = std::make_shared<Options>();
  Command command = {
      .name = "serve",
      .summary = "Run the daemon",
      .examples =
          {"gradpool serve --data-dir checkpoints --max-memory 8GiB",
           "gradpool serve --config gradpool.toml --metrics 127.0.0.1:9741",
           "gradpool serve --listen 0.0.0.0 --tls-cert a.crt --tls-key a.key --token-file token",
           "gradpool serve --listen :7412 --shard 1 --shards 127.0.0.1:7411,127.0.0.1:7412"},
      .run = [options] { return Serve(options->server); },
      .report = [](const std::string& failure) { Log(LogLevel::kError, failure); }};
  AddServerFlags(command, options->server, options->log);
  return command;
}

}  // namespace gradpool::cli
