#include "server/network/acceptor.h"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <set>
#include <string>
#include <utility>

#include "absl/time/clock.h"
#include "base/status.h"
#include "base/system/machine.h"
#include "base/text/log.h"
#include "base/threads/clock.h"
#include "wire/network/channel.h"

namespace gradpool::server {
namespace {

// For checkpoints, the folder's lock and the peers to other shards.
constexpr int64_t kSpareDescriptors = 32;
constexpr absl::Duration kPauseAfterFailure = absl::Milliseconds(50);
constexpr absl::Duration kLongestSilence = absl::Seconds(1);
constexpr int kCheckSilenceEveryMs = 100;
constexpr absl::Duration kWarnEvery = absl::Minutes(1);

// The port lies at the same place in both families.
in_port_t& PortOf(sockaddr* address) { return reinterpret_cast<sockaddr_in*>(address)->sin_port; }

// Returns errno, or 0 and the port that was bound in `address`.
int ListenOn(const addrinfo& address, std::vector<Descriptor>& listeners) {
  Descriptor listener(socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!listener.is_open()) return errno;
  const int on = 1;
  const int off = 0;
  setsockopt(listener.number(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  setsockopt(listener.number(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  socklen_t size = address.ai_addrlen;
  if (bind(listener.number(), address.ai_addr, size) != 0 ||
      listen(listener.number(), INT32_MAX) != 0 ||
      getsockname(listener.number(), address.ai_addr, &size) != 0) {
    return errno;
  }
  listeners.push_back(std::move(listener));
  return 0;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Acceptor>> Acceptor::Listen(const wire::Address& address) {
  // Either wildcard means both families: one IPv6 socket serves them, or else there is only IPv4.
  const bool is_wildcard = address.host == "0.0.0.0" || address.host == "::";
  const std::vector<std::string> hosts =
      is_wildcard ? std::vector<std::string>{"::", "0.0.0.0"} : std::vector{address.host};
  std::unique_ptr<Acceptor> acceptor(new Acceptor);
  acceptor->port_ = address.port;
  int error = 0;
  for (const std::string& host : hosts) {
    if (!acceptor->listeners_.empty() || error == EADDRINUSE) break;
    const addrinfo hints = {.ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (const int failure = getaddrinfo(host.c_str(), "0", &hints, &found))
      return InvalidArgument("cannot listen on %s: %s", address.ToString(), gai_strerror(failure));
    std::set<std::string> seen;
    for (const addrinfo* one = found; one != nullptr && error != EADDRINUSE; one = one->ai_next) {
      if (!seen.emplace(reinterpret_cast<const char*>(one->ai_addr), one->ai_addrlen).second)
        continue;
      PortOf(one->ai_addr) = htons(acceptor->port_);
      error = ListenOn(*one, acceptor->listeners_);
      if (error == 0) acceptor->port_ = ntohs(PortOf(one->ai_addr));
    }
    freeaddrinfo(found);
  }
  acceptor->stop_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  if (!acceptor->stop_.is_open()) error = errno;
  // A port that was picked need not be free in the other family.
  const bool is_taken = error == EADDRINUSE && address.port != 0;
  if (!acceptor->listeners_.empty() && !is_taken && acceptor->stop_.is_open()) return acceptor;
  return FailedPrecondition("cannot listen on %s: %s", address.ToString(), std::strerror(error));
}

Acceptor::~Acceptor() {
  eventfd_write(stop_.number(), 1);
  if (thread_.joinable()) thread_.join();
  // Closing does not free the port while a forked child has a copy.
  for (const Descriptor& listener : listeners_) shutdown(listener.number(), SHUT_RDWR);
}

void Acceptor::Start(OnConnection on_connection) {
  thread_ = std::thread([this, on_connection = std::move(on_connection)] { Run(on_connection); });
}

void Acceptor::Run(const OnConnection& on_connection) {
  while (true) {
    std::vector<pollfd> watched;
    watched.reserve(silent_.size() + listeners_.size() + 1);
    for (const Silent& one : silent_) watched.push_back({one.socket.number(), POLLIN});
    for (const Descriptor& listener : listeners_) watched.push_back({listener.number(), POLLIN});
    watched.push_back({stop_.number(), POLLIN});
    const int timeout = silent_.empty() ? -1 : kCheckSilenceEveryMs;
    if (poll(watched.data(), watched.size(), timeout) < 0) absl::SleepFor(kPauseAfterFailure);
    if (watched.back().revents != 0) return;
    const absl::Time too_old = MonotonicNow() - kLongestSilence;
    for (size_t i = 0; i < silent_.size(); ++i) {
      if (watched[i].revents != 0 || silent_[i].since < too_old)
        on_connection(silent_[i].listener, silent_[i].socket.Release());
    }
    std::erase_if(silent_, [](const Silent& one) { return !one.socket.is_open(); });
    for (const Descriptor& listener : listeners_) Accept(listener);
  }
}

void Acceptor::Accept(const Descriptor& listener) {
  Descriptor socket(accept4(listener.number(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket.is_open()) {
    if (errno == EAGAIN || errno == ECONNABORTED) return;
    if (errno == EMFILE || errno == ENFILE) WarnOfLimit();
    return absl::SleepFor(kPauseAfterFailure);
  }
  // The lowest free number is always given, so all below this one are in use.
  const int64_t limit = DescriptorLimit();
  if (socket.number() >= limit - std::min(kSpareDescriptors, limit / 4)) return WarnOfLimit();
  wire::ConfigureAccepted(socket.number());
  silent_.push_back({listener.number(), std::move(socket), MonotonicNow()});
}

void Acceptor::WarnOfLimit() {
  if (MonotonicNow() < next_warning_) return;
  next_warning_ = MonotonicNow() + kWarnEvery;
  Log(LogLevel::kWarning,
      absl::StrFormat("connections are turned away until others close, since the limit of %d open "
                      "files is near; raise it with `ulimit -n` or LimitNOFILE",
                      DescriptorLimit()));
}

}  // namespace gradpool::server
