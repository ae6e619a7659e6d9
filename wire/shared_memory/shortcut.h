// A Unix socket beside an Exchange stream, which carries its small frames at a third of the cost.
//
// The stream stays what is authenticated, cancelled and finished, and the socket ends with it. The
// frames that answer a request go the way that it came, until one is too large: then a detour sign
// sends the client to the stream for the rest of the call.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <utility>

#include "absl/time/time.h"
#include "base/system/descriptor.h"

namespace gradpool::wire {

class Shortcut {
 public:
  struct Event {
    enum class Kind { kNothing, kFrame, kDetour, kClosed };
    Kind kind = Kind::kNothing;
    grpc::ByteBuffer frame;
  };

  explicit Shortcut(Descriptor socket) : socket_(std::move(socket)) {}

  const Descriptor& socket() const { return socket_; }

  static bool Takes(const grpc::ByteBuffer& frame);
  // They never wait. False if the other end has gone, or has long stopped reading.
  bool Send(const grpc::ByteBuffer& frame) const;
  bool SendDetour() const;

  Event Next(absl::Duration timeout = absl::ZeroDuration()) const;

 private:
  Descriptor socket_;
};

}  // namespace gradpool::wire
