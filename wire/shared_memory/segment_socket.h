// The Unix socket over which a client hands segments to a server. Nothing here blocks.
//
// The client's first message is the offer's password, and the server's only one is the countersign.
// Each later message is a segment's id: with a descriptor it attaches, and without one it detaches.
// There are no answers. A server that meets an unknown id in a call reads its sockets first.
//
// A socket whose first message is the password and then an id is to be a shortcut.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/system/descriptor.h"

namespace gradpool::wire {

// The names are abstract, so they vanish with their process and hold in one network namespace.
absl::StatusOr<Descriptor> ListenOnHost(const std::string& name);
absl::StatusOr<Descriptor> ConnectOnHost(const std::string& name);

inline std::string BytesOfId(uint64_t id) {
  return {reinterpret_cast<const char*>(&id), sizeof id};
}

// Closing is not enough for the other end to hear of it, while a forked child has a copy.
void HangUp(const Descriptor& socket);
// Lets descriptors be sent to a socket that came from ListenOnHost. From Linux 6.16 they cannot be
// before, which matters because dropping a stranger's descriptor can block.
void AllowFiles(const Descriptor& socket);

struct SocketMessage {
  std::string bytes;  // Empty if the socket has been closed.
  Descriptor file;
};

// Whether it has gone.
bool SendMessage(const Descriptor& socket, std::string_view bytes,
                 const Descriptor& file = Descriptor());
// No value if none has come. Any descriptor is dropped unless `takes_file`.
std::optional<SocketMessage> ReceiveMessage(const Descriptor& socket, bool takes_file = false);

}  // namespace gradpool::wire
