#include "tests/support/proxy.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>
#include <vector>

namespace gradpool::test {
namespace {

// Of the proxy and of its sockets. Small, so that a sender soon feels a freeze.
constexpr int kBufferBytes = 256 << 10;

int Checked(int result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

int NewSocket() { return Checked(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"); }

sockaddr_in Loopback(uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

bool WouldBlock(ssize_t result) { return result < 0 && (errno == EAGAIN || errno == EINTR); }

}  // namespace

class Proxy::Socket {
 public:
  explicit Socket(int fd) : fd_(fd) {
    const int on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &kBufferBytes, sizeof kBufferBytes);
  }
  Socket(Socket&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  ~Socket() {
    if (fd_ >= 0) close(fd_);
  }

  int fd() const { return fd_; }

 private:
  int fd_;
};

struct Proxy::Link {
  int Source(Direction way) const { return (way == Direction::kToServer ? client : server).fd(); }
  int Sink(Direction way) const { return (way == Direction::kToServer ? server : client).fd(); }

  Socket client;
  Socket server;
  int number;
  std::array<std::string, 2> unsent;  // By direction.
};

Proxy::Proxy(const std::string& server)
    : server_port_(std::stoi(server.substr(server.rfind(':') + 1))),
      listener_(NewSocket()),
      wake_(Checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")) {
  sockaddr_in address = Loopback(0);
  socklen_t size = sizeof address;
  Checked(bind(listener_, reinterpret_cast<sockaddr*>(&address), size), "bind");
  Checked(listen(listener_, SOMAXCONN), "listen");
  Checked(getsockname(listener_, reinterpret_cast<sockaddr*>(&address), &size), "getsockname");
  address_ = "127.0.0.1:" + std::to_string(ntohs(address.sin_port));
  thread_ = std::thread([this] { Run(); });
}

Proxy::~Proxy() {
  {
    MutexLock lock(mu_);
    stopping_ = true;
  }
  Wake();
  thread_.join();
  close(listener_);
  close(wake_);
}

void Proxy::StrikeAfter(uint64_t bytes, Direction direction, Fault fault) {
  MutexLock lock(mu_);
  strike_ = {passed_[static_cast<int>(direction)] + bytes, direction, fault};
  has_struck_ = frozen_ = false;
  Wake();
}

bool Proxy::has_struck() const {
  MutexLock lock(mu_);
  return has_struck_;
}

void Proxy::Freeze() {
  MutexLock lock(mu_);
  frozen_ = true;
}

void Proxy::Heal() {
  MutexLock lock(mu_);
  strike_.reset();
  frozen_ = false;
  left_open_.clear();
  Wake();
}

void Proxy::Filter(std::function<bool(int, std::string_view)> passes) {
  MutexLock lock(mu_);
  passes_ = std::move(passes);
}

uint64_t Proxy::passed(Direction direction) const {
  MutexLock lock(mu_);
  return passed_[static_cast<int>(direction)];
}

void Proxy::Wake() const { eventfd_write(wake_, 1); }

void Proxy::Run() {
  using enum Direction;
  std::vector<pollfd> watched;
  for (bool has_caller = false;;) {
    watched = {{wake_, POLLIN, 0}};
    {
      MutexLock lock(mu_);
      if (stopping_) return;
      if (has_caller && !frozen_) Accept();
      for (auto link = links_.begin(); link != links_.end();) {
        const bool alive = Pump(*link, kToServer) && Pump(*link, kToClient);
        link = alive ? std::next(link) : links_.erase(link);
      }
      if (!frozen_) {
        watched.push_back({listener_, POLLIN, 0});
        for (const Link& link : links_) {
          for (const Direction way : {kToServer, kToClient}) {
            watched.push_back(link.unsent[static_cast<int>(way)].empty()
                                  ? pollfd{link.Source(way), POLLIN, 0}
                                  : pollfd{link.Sink(way), POLLOUT, 0});
          }
        }
      }
    }
    poll(watched.data(), watched.size(), -1);
    has_caller = watched.size() > 1 && watched[1].revents != 0;
    eventfd_t wakes = 0;
    eventfd_read(wake_, &wakes);
  }
}

void Proxy::Accept() {
  Link link = {Socket(accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC)), Socket(NewSocket()),
               ++connections_};
  const sockaddr_in address = Loopback(server_port_);
  if (connect(link.server.fd(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) {
    links_.push_back(std::move(link));
  }
}

bool Proxy::Pump(Link& link, Direction direction) {
  if (frozen_) return true;
  std::string& unsent = link.unsent[static_cast<int>(direction)];
  if (unsent.empty()) {
    std::array<char, kBufferBytes> buffer;
    const ssize_t count = recv(link.Source(direction), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (count <= 0) return WouldBlock(count);
    if (passes_ && !passes_(link.number, {buffer.data(), static_cast<size_t>(count)})) return true;
    unsent.assign(buffer.data(), count);
  }
  uint64_t& passed = passed_[static_cast<int>(direction)];
  const uint64_t limit = strike_ && strike_->direction == direction ? strike_->at : UINT64_MAX;
  const size_t allowed = std::min<uint64_t>(unsent.size(), limit - passed);
  const ssize_t sent =
      send(link.Sink(direction), unsent.data(), allowed, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent < 0) return WouldBlock(sent);
  unsent.erase(0, sent);
  passed += sent;
  return passed < limit || StrikeAt(link);
}

bool Proxy::StrikeAt(Link& link) {
  const Fault fault = std::exchange(strike_, std::nullopt)->fault;
  has_struck_ = true;
  if (fault == Fault::kCutClient) left_open_.push_back(std::move(link.server));
  frozen_ = fault == Fault::kFreeze;
  return frozen_;
}

}  // namespace gradpool::test
