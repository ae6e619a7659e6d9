// Raw gRPC streams that are driven by the thread that uses them.
#pragma once

#include <grpc/support/time.h>
#include <grpcpp/support/byte_buffer.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "wire/network/address.h"

namespace gradpool::wire {

class Channel;

// For gRPC, by its monotonic clock.
gpr_timespec DeadlineIn(absl::Duration timeout);

// A stream on each of some channels. They have a completion queue of their own, so an answer wakes
// the caller with no other thread between. Not thread-safe. Destruction cancels the streams, and
// does not wait for a frozen server.
class ClientStreams {
 public:
  struct Event {
    enum class Kind { kNothing, kWritable, kMessage, kBroken };
    Kind kind = Kind::kNothing;
    size_t stream = 0;
    grpc::ByteBuffer message;
    absl::Status status;  // Why it broke, which is never OK.
  };

  ClientStreams(const std::vector<std::shared_ptr<Channel>>& channels, const char* method);
  ~ClientStreams();
  ClientStreams(const ClientStreams&) = delete;
  ClientStreams& operator=(const ClientStreams&) = delete;

  // Waits for the next event. After kBroken none of the streams is of any more use.
  Event Next(absl::Duration timeout);

  // kBroken for a stream whose server has moved away. After a long silence it also has the
  // channels look again. Next does this by itself, for as long as it is what waits.
  Event FindMove(absl::Duration silence);

  bool is_writable(size_t stream = 0) const;
  // Requires is_writable.
  void Write(const grpc::ByteBuffer& message, size_t stream = 0);

  // The IP address and the port that the stream is connected to. Requires that it has had a
  // message.
  absl::StatusOr<Address> ServerOf(size_t stream) const;

  // Sleeps, while letting gRPC reconnect, which it does only on threads that wait in it.
  static void Pause(absl::Duration duration);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gradpool::wire
