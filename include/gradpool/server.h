// A server inside this process. `gradpool serve` is one of these and little else.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace gradpool {

struct ServerOptions {
  std::string listen = "127.0.0.1:0";  // Port 0 picks a free one.
  // Allows an address other than loopback. Whoever can reach it can read and change everything.
  bool insecure = false;
  // Bytes for stored state and data in flight. By default 80% of the cgroup or the machine.
  std::optional<uint64_t> max_memory;
  // A client that is in the middle of a transfer and moves nothing for this long is cut off.
  absl::Duration stall_timeout = absl::Seconds(10);
  // How often a waiting call is told what it waits for.
  absl::Duration notice_every = absl::Seconds(30);
};

// Thread-safe.
class Server {
 public:
  // Returns once it listens. Fails if the address is in use.
  static absl::StatusOr<Server> Start(const ServerOptions& options = {});

  Server(Server&&) noexcept;
  Server& operator=(Server&&) noexcept;
  ~Server();

  // "HOST:PORT", with the port that was picked.
  const std::string& address() const;

  // Blocks until the server has stopped, because of Close or because a client asked it to.
  void Wait();

  // Tells every waiting call that the server is shutting down, and stops. Destruction does too.
  void Close();

 private:
  class Impl;
  explicit Server(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradpool
