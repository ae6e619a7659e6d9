// A raw gRPC stream that is driven by the thread that uses it.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <memory>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace grpc {
class Channel;
}

namespace gradpool::client {

// It has a completion queue of its own, so an answer wakes the caller with no other thread between.
// Not thread-safe. Destruction cancels the stream, and does not wait for a frozen server.
class Pipe {
 public:
  enum class Event { kNothing, kWritable, kMessage, kBroken };

  Pipe(const std::shared_ptr<grpc::Channel>& channel, const char* method);
  ~Pipe();
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;

  // Waits for the next event. After kBroken only status() may be used.
  Event Next(absl::Duration timeout);

  bool is_writable() const;
  // Requires is_writable().
  void Write(const grpc::ByteBuffer& message);
  // That of the last kMessage.
  grpc::ByteBuffer TakeMessage();
  // Why it broke. Never OK.
  absl::Status status() const;

  // Sleeps, while letting gRPC reconnect, which it does only on threads that wait in it.
  static void Pause(absl::Duration duration);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gradpool::client
