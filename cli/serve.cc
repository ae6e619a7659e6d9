#include <pthread.h>

#include <csignal>
#include <cstdio>
#include <thread>

#include "base/status.h"
#include "cli/commands.h"

namespace gradpool::cli {

absl::Status Serve(const ServerOptions& options) {
  // Blocked before any thread starts, so that they all inherit that and only sigwait sees them.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  // Whoever started the daemon may close its output.
  std::signal(SIGPIPE, SIG_IGN);

  GP_ASSIGN_OR_RETURN(Server server, Server::Start(options));
  std::fputs("gradpool: models and accumulators live in memory, and nothing is saved\n", stderr);
  std::printf("listening on %s\n", server.address().c_str());
  std::fflush(stdout);

  std::thread watcher([&] {
    int received = 0;
    sigwait(&signals, &received);
    server.Close();
  });
  absl::Status status = server.Wait();
  pthread_kill(watcher.native_handle(),
               SIGINT);  // If a client stopped it, the watcher still waits.
  watcher.join();
  return status;
}

}  // namespace gradpool::cli
