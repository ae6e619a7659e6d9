#include <pthread.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "base/memory/buffer.h"
#include "base/status.h"
#include "base/system/machine.h"
#include "base/system/process.h"
#include "checkpoint/file.h"
#include "cli/commands/commands.h"
#include "cli/commands/server_flags.h"
#include "server/options.h"
#include "wire/network/channel.h"

namespace gradpool::cli {
namespace {

// A daemon that others can find again is one that outlives its jobs, and so it saves.
absl::Status ChooseDataDir(ServerFlags& flags) {
  GP_ASSIGN_OR_RETURN(const wire::Address address, wire::Address::Parse(flags.server.listen));
  if (flags.in_memory || !flags.server.data_dir.empty() || address.port == 0)
    return absl::OkStatus();
  flags.server.data_dir = absl::StrFormat("gradpool-data/%d", address.port);
  GP_RETURN_IF_ERROR(server::Validate(flags.server));
  absl::Status made = checkpoint::MakeFolders(flags.server.data_dir);
  if (made.ok()) return made;
  return Failure(made.code(),
                 "%s. Name a folder for checkpoints with --data-dir, or pass --in-memory",
                 made.message());
}

// Runs until a client's request to stop, or SIGTERM or SIGINT. After one of those it keeps trying
// to save, until the next SIGINT.
absl::Status Serve(ServerFlags flags) {
  GP_RETURN_IF_ERROR(ChooseDataDir(flags));
  const ServerOptions& options = flags.server;
  // Blocked before any thread starts, so that they all inherit that and only sigwait sees them.
  const sigset_t signals = BlockSignals({SIGTERM, SIGINT});
  // Whoever started the daemon may close its output.
  std::signal(SIGPIPE, SIG_IGN);
  AllowAllDescriptors();
  ShareHeaps();
  wire::BoundReadBuffers();
  // Debian's Abseil checks the order of gRPC's locks, at a twentieth of a small call's time.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);

  GP_ASSIGN_OR_RETURN(Server server, Server::Start(options));
  if (options.data_dir.empty()) {
    Announce(
        absl::StrFormat("%s, models live in memory and nothing is saved",
                        flags.in_memory ? "with --in-memory" : "with port 0 and no --data-dir"));
  } else {
    Announce("checkpoints are saved in " +
             checkpoint::QuotePath(checkpoint::Absolute(options.data_dir)));
  }
  if (options.token_file.empty() && std::getenv("GRADPOOL_TOKEN") != nullptr) {
    Announce(
        "GRADPOOL_TOKEN is only for clients; with no --token-file this daemon asks for no token");
  }
  std::printf("listening on %s\n", server.address().c_str());
  std::fflush(stdout);

  std::atomic<bool> has_stopped = false;
  std::thread watcher([&] {
    int received = 0;
    sigwait(&signals, &received);
    server.CloseWhenSaved();
    // Wrappers pass SIGTERM on, and so it may come twice. Only a person's Ctrl-C gives up.
    for (received = 0; received != SIGINT && !has_stopped;) sigwait(&signals, &received);
    server.Close();
  });
  absl::Status status = server.Wait();
  has_stopped = true;
  pthread_kill(watcher.native_handle(), SIGINT);
  watcher.join();
  return status;
}

}  // namespace

Command ServeCommand() {
  const auto flags = std::make_shared<ServerFlags>(ServerOptions{.listen = "127.0.0.1:7411"});
  Command command = {
      .name = "serve",
      .summary = "Run the daemon",
      .examples =
          {"gradpool serve --data-dir checkpoints --max-memory 8GiB",
           "gradpool serve --config gradpool.toml --metrics 127.0.0.1:9741",
           "gradpool serve --listen 0.0.0.0 --tls-cert a.crt --tls-key a.key --token-file token",
           "gradpool serve --listen :7412 --shard 1 --shards 127.0.0.1:7411,127.0.0.1:7412",
           "gradpool serve --listen :7412 --etcd 127.0.0.1:2379 --cluster lm"},
      .run = [flags] { return Serve(*flags); },
      .report = [](const std::string& failure) { Log(LogLevel::kError, failure); }};
  AddServerFlags(command, *flags, "gradpool-data/PORT, and none for port 0");
  return command;
}

}  // namespace gradpool::cli
