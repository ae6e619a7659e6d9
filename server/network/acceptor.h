// Listens for TCP connections, and hands them on.
#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/system/descriptor.h"
#include "wire/network/address.h"

namespace gradpool::server {

// gRPC 1.51's own loop ends for good at the first failure of accept(), and would let connections
// take the descriptors that a checkpoint needs.
class Acceptor {
 public:
  // Gets a connection's socket, which it then owns, once its first bytes have come or it has been
  // silent for a while. Those bytes tell a pipe from gRPC.
  using OnConnection = std::function<void(int listener, int socket)>;

  // Listens on every address of the host that this machine has. Fails if one is in use.
  static absl::StatusOr<std::unique_ptr<Acceptor>> Listen(const wire::Address& address);
  ~Acceptor();

  int port() const { return port_; }
  // `on_connection` runs on a thread of this, until destruction.
  void Start(OnConnection on_connection);

 private:
  struct Silent {
    int listener;
    Descriptor socket;
    absl::Time since;
  };

  Acceptor() = default;
  void Run(const OnConnection& on_connection);
  void Accept(const Descriptor& listener);
  void WarnOfLimit();

  int port_ = 0;
  std::vector<Descriptor> listeners_;
  std::vector<Silent> silent_;
  Descriptor stop_;
  std::thread thread_;
  absl::Time next_warning_ = absl::InfinitePast();
};

}  // namespace gradpool::server
