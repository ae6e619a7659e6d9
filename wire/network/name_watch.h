// Notices when a host's name comes to stand for another address.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace gradpool::wire {

// gRPC looks a name up again only once its connection has failed, and a machine that vanishes takes
// half a minute to count as that. Thread-safe.
class NameWatch {
 public:
  explicit NameWatch(const std::string& host);

  // Looks the name up in the background, unless that was done within a second or it is an address.
  void LookAgain() const;
  // How often the name has lost all the addresses that it had, or gained its first.
  uint64_t moves() const;

 private:
  struct State;
  std::shared_ptr<State> state_;  // Shared with a lookup, which nothing waits for.
};

}  // namespace gradpool::wire
