// One of the plain TCP connections beside a stream, as docs/transport.md describes them.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "base/system/descriptor.h"
#include "wire/network/address.h"

struct ssl_st;

namespace gradpool::wire {

// If a new connection has begun as a pipe does, consumes those bytes and returns their ticket.
// Otherwise it reads nothing.
std::optional<uint64_t> TakeTicket(int socket);

// It never blocks, and any failure is Unavailable and final. Not thread-safe.
class Pipe {
 public:
  // With a `key`, which both ends must have, all that follows the ticket is under TLS.
  static absl::StatusOr<std::unique_ptr<Pipe>> Connect(const Address& numeric, uint64_t ticket,
                                                       std::string key);
  // For after TakeTicket.
  static std::unique_ptr<Pipe> Accept(Descriptor socket, std::string key);
  ~Pipe();

  // Goes on with the greeting, which must end before any Read or Write.
  absl::Status Greet();
  bool is_greeted() const { return greeting_ == Greeting::kOver; }

  // These return how many bytes moved. After 0, wait for `awaited`, and offer the same bytes.
  absl::StatusOr<size_t> Read(std::span<std::byte> into);
  absl::StatusOr<size_t> Write(std::span<iovec> from);

  const Descriptor& socket() const { return socket_; }
  // POLLIN or POLLOUT.
  short awaited() const { return awaited_; }

 private:
  enum class Greeting { kSendTicket, kAwaitWelcome, kSendWelcome, kOver };

  Pipe(Descriptor socket, Greeting greeting, std::string key);
  absl::Status StartTls();
  absl::StatusOr<size_t> Outcome(ssize_t result, short awaited);
  absl::StatusOr<size_t> OutcomeOfTls(int result);

  const Descriptor socket_;
  const std::string key_;
  Greeting greeting_;
  uint64_t ticket_ = 0;
  short awaited_ = 0;
  ssl_st* tls_ = nullptr;
};

}  // namespace gradpool::wire
