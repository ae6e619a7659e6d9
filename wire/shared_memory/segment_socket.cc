#include "wire/shared_memory/segment_socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <cstddef>
#include <cstring>

#include "wire/network/inherited_sockets.h"

namespace gradpool::wire {
namespace {

constexpr size_t kLongestMessage = 64;

void SetTakesFiles(const Descriptor& socket, int takes) {
  constexpr int kPassRights = 83;  // Older C libraries lack the name SO_PASSRIGHTS.
  setsockopt(socket.number(), SOL_SOCKET, kPassRights, &takes, sizeof takes);
}

// Room for one descriptor and no more, so that the kernel drops any others.
struct Control {
  void AddTo(msghdr& message) {
    message.msg_control = bytes;
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }

  alignas(cmsghdr) char bytes[CMSG_SPACE(sizeof(int))] = {};
};

// `use` is bind or connect.
absl::StatusOr<Descriptor> OpenSocket(const std::string& name, decltype(&connect) use) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  const size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  Descriptor opened(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (opened.is_open() && use(opened.number(), reinterpret_cast<const sockaddr*>(&address),
                              offsetof(sockaddr_un, sun_path) + 1 + length) == 0) {
    return opened;
  }
  return errno == ECONNREFUSED ? absl::NotFoundError("it is on another host or in a container")
                               : absl::UnavailableError(std::strerror(errno));
}

}  // namespace

absl::StatusOr<Descriptor> ListenOnHost(const std::string& name) {
  absl::StatusOr<Descriptor> bound = OpenSocket(name, bind);
  if (bound.ok()) SetTakesFiles(*bound, 0);
  if (!bound.ok() || listen(bound->number(), SOMAXCONN) == 0) return bound;
  return absl::UnavailableError(std::strerror(errno));
}

absl::StatusOr<Descriptor> ConnectOnHost(const std::string& name) {
  absl::StatusOr<Descriptor> connected = OpenSocket(name, connect);
  if (connected.ok()) MarkAsConnection(*connected);
  return connected;
}

void HangUp(const Descriptor& socket) { shutdown(socket.number(), SHUT_RDWR); }

void AllowFiles(const Descriptor& socket) { SetTakesFiles(socket, 1); }

bool SendMessage(const Descriptor& socket, std::string_view bytes, const Descriptor& file) {
  iovec data = {const_cast<char*>(bytes.data()), bytes.size()};
  msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
  Control control;
  if (const int number = file.number(); file.is_open()) {
    control.AddTo(message);
    auto* rights = reinterpret_cast<cmsghdr*>(control.bytes);
    rights->cmsg_len = CMSG_LEN(sizeof number);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  }
  return sendmsg(socket.number(), &message, MSG_DONTWAIT | MSG_NOSIGNAL) == std::ssize(bytes);
}

std::optional<SocketMessage> ReceiveMessage(const Descriptor& socket, bool takes_file) {
  char bytes[kLongestMessage];
  iovec data = {bytes, sizeof bytes};
  msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
  Control control;
  if (takes_file) control.AddTo(message);
  const ssize_t size = recvmsg(socket.number(), &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (size < 0) return errno == EAGAIN ? std::nullopt : std::optional(SocketMessage());
  int number = -1;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len == CMSG_LEN(sizeof number)) {
    std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  }
  return SocketMessage{{bytes, static_cast<size_t>(size)}, Descriptor(number)};
}

}  // namespace gradpool::wire
