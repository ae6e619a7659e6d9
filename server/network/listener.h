#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/daemon.h"
#include "server/network/acceptor.h"
#include "server/network/auth.h"

namespace gradpool::server {

// The gRPC server, with health and reflection, and the threads that serve its streams.
class Listener {
 public:
  // `daemon` and `gate` must outlive the listener.
  static absl::StatusOr<std::unique_ptr<Listener>> Start(std::unique_ptr<Acceptor> acceptor,
                                                         int threads, Daemon& daemon, Gate& gate);
  virtual ~Listener() = default;

  virtual int port() const = 0;

  // Ends every stream and stops the threads. Call it once, before destruction, with the registry
  // closed, and while the daemon's clock and executor still run.
  virtual void Stop() = 0;
};

}  // namespace gradpool::server
