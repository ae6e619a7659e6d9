// Loopback addresses for servers that must know each other's before they start.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace gradpool::test {

// Each port stays bound, but does not listen. So the system gives it to nobody else, while a server
// that asks for it by number gets it, also after a restart.
class Ports {
 public:
  explicit Ports(int count) {
    for (int i = 0; i < count; ++i) {
      const int held = sockets_.emplace_back(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
      const int on = 1;
      sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
      socklen_t size = sizeof address;
      auto* generic = reinterpret_cast<sockaddr*>(&address);
      if (setsockopt(held, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
          bind(held, generic, size) != 0 || getsockname(held, generic, &size) != 0) {
        throw std::runtime_error("cannot reserve a port");
      }
      addresses_.push_back("127.0.0.1:" + std::to_string(ntohs(address.sin_port)));
    }
  }
  ~Ports() {
    for (const int held : sockets_) close(held);
  }
  Ports(const Ports&) = delete;
  Ports& operator=(const Ports&) = delete;

  const std::vector<std::string>& addresses() const { return addresses_; }

 private:
  std::vector<int> sockets_;
  std::vector<std::string> addresses_;
};

}  // namespace gradpool::test
