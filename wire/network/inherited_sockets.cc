#include "wire/network/inherited_sockets.h"

#include <dirent.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>

#include <charconv>
#include <cstddef>
#include <cstring>

namespace gradpool::wire {
namespace {

constexpr timeval kMarkingTimeout = {kMarkingTimeoutMs / 1000, kMarkingTimeoutMs % 1000 * 1000L};

// Zero if `number` is not a socket with that option.
template <typename T>
T OptionOf(int number, int level, int name) {
  T value{};
  socklen_t size = sizeof value;
  getsockopt(number, level, name, &value, &size);
  return value;
}

bool IsMarked(int number) {
  if (OptionOf<int>(number, SOL_SOCKET, SO_DOMAIN) != AF_UNIX) {
    return OptionOf<int>(number, IPPROTO_TCP, TCP_USER_TIMEOUT) == kMarkingTimeoutMs;
  }
  const auto timeout = OptionOf<timeval>(number, SOL_SOCKET, SO_SNDTIMEO);
  return timeout.tv_sec == kMarkingTimeout.tv_sec && timeout.tv_usec == kMarkingTimeout.tv_usec;
}

// It does without opendir, which allocates.
template <typename Visit>
void ForEachDescriptor(Visit visit) {
  const Descriptor folder(open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  char entries[4096];
  while (true) {
    const ssize_t size = syscall(SYS_getdents64, folder.number(), entries, sizeof entries);
    if (size <= 0) return;
    decltype(dirent64::d_reclen) length = 0;
    for (const char* entry = entries; entry < entries + size; entry += length) {
      std::memcpy(&length, entry + offsetof(dirent64, d_reclen), sizeof length);
      const char* name = entry + offsetof(dirent64, d_name);
      int number = -1;
      if (std::from_chars(name, name + std::strlen(name), number).ec == std::errc()) visit(number);
    }
  }
}

}  // namespace

void MarkAsConnection(const Descriptor& socket) {
  setsockopt(socket.number(), SOL_SOCKET, SO_SNDTIMEO, &kMarkingTimeout, sizeof kMarkingTimeout);
}

void ReleaseInheritedConnections() {
  const Descriptor unconnected(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  ForEachDescriptor([&](int number) {
    if (IsMarked(number)) dup3(unconnected.number(), number, O_CLOEXEC);
  });
}

}  // namespace gradpool::wire
