// A TCP proxy on loopback that fails at a chosen byte.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <string>
#include <thread>

#include "base/threads/mutex.h"

namespace gradpool::test {

// Clients connect to address() as if it were the server's. Thread-safe.
class Proxy {
 public:
  enum class Direction { kToServer, kToClient };
  enum class Fault {
    kCut,        // Closes the connection that carried the byte, at both ends.
    kCutClient,  // Closes only the client's end. The server is left to think that all is well.
    kFreeze,     // Moves nothing more on any connection, and closes none.
  };

  // `server` is "127.0.0.1:PORT".
  explicit Proxy(const std::string& server);
  ~Proxy();

  const std::string& address() const { return address_; }

  // Lets exactly `bytes` more pass in `direction`, and then strikes once. It ends an earlier
  // freeze.
  void StrikeAfter(uint64_t bytes, Direction direction, Fault fault);
  // Whether the latest StrikeAfter has struck.
  bool has_struck() const;
  void Freeze();
  // Ends a freeze, calls off a strike, and closes the server's ends that kCutClient left open.
  void Heal();

  // From now on, bytes are lost in silence unless `passes`, which runs on the proxy's thread.
  void Filter(std::function<bool(int connection, std::string_view bytes)> passes);

  // The bytes that have passed, over all connections.
  uint64_t passed(Direction direction) const;

 private:
  class Socket;
  struct Link;
  struct Strike {
    uint64_t at;  // Of passed_[direction].
    Direction direction;
    Fault fault;
  };

  void Run();
  void Accept() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Moves what it can with no waiting. False once the link is dead.
  bool Pump(Link& link, Direction direction) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool StrikeAt(Link& link) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Wake() const;

  const uint16_t server_port_;
  const int listener_;
  const int wake_;
  std::string address_;

  mutable Mutex mu_;
  std::list<Link> links_ ABSL_GUARDED_BY(mu_);
  std::list<Socket> left_open_ ABSL_GUARDED_BY(mu_);
  uint64_t passed_[2] ABSL_GUARDED_BY(mu_) = {};
  std::optional<Strike> strike_ ABSL_GUARDED_BY(mu_);
  std::function<bool(int, std::string_view)> passes_ ABSL_GUARDED_BY(mu_);
  int connections_ ABSL_GUARDED_BY(mu_) = 0;
  bool has_struck_ ABSL_GUARDED_BY(mu_) = false;
  bool frozen_ ABSL_GUARDED_BY(mu_) = false;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::thread thread_;
};

}  // namespace gradpool::test
