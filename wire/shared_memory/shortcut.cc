#include "wire/shared_memory/shortcut.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <string_view>

#include "wire/frames/limits.h"
#include "wire/shared_memory/segment_socket.h"

namespace gradpool::wire {
namespace {

// Less than any chunk with its header, so that a response of many frames never fills the socket.
constexpr size_t kLargestFrame = kSmallestChunkBytes;
// No protobuf message begins so.
constexpr std::string_view kDetourSign("\0", 1);

}  // namespace

bool Shortcut::Takes(const grpc::ByteBuffer& frame) { return frame.Length() <= kLargestFrame; }

bool Shortcut::Send(const grpc::ByteBuffer& frame) const {
  grpc::Slice bytes;
  return (frame.TrySingleSlice(&bytes).ok() || frame.DumpToSingleSlice(&bytes).ok()) &&
         SendMessage(socket_, {reinterpret_cast<const char*>(bytes.begin()), bytes.size()});
}

bool Shortcut::SendDetour() const { return SendMessage(socket_, kDetourSign); }

Shortcut::Event Shortcut::Next(absl::Duration timeout) const {
  if (timeout > absl::ZeroDuration()) {
    pollfd readable = {socket_.number(), POLLIN};
    const timespec limit = absl::ToTimespec(timeout);
    if (ppoll(&readable, 1, &limit, nullptr) <= 0) return {};
  }
  char bytes[kLargestFrame];
  const ssize_t size = recv(socket_.number(), bytes, sizeof bytes, MSG_DONTWAIT | MSG_TRUNC);
  if (size < 0 && errno == EAGAIN) return {};
  if (size <= 0 || std::cmp_greater(size, sizeof bytes)) return {Event::Kind::kClosed};
  if (std::string_view(bytes, size) == kDetourSign) return {Event::Kind::kDetour};
  const grpc::Slice slice(bytes, size);
  return {Event::Kind::kFrame, grpc::ByteBuffer(&slice, 1)};
}

}  // namespace gradpool::wire
