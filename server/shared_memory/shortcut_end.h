#pragma once

#include <poll.h>

#include <functional>
#include <utility>

#include "server/network/poller.h"
#include "wire/shared_memory/segment_socket.h"
#include "wire/shared_memory/shortcut.h"

namespace gradpool::server {

// The server's end of a shortcut, which a poller watches.
class ShortcutEnd : public wire::Shortcut {
 public:
  ShortcutEnd(Descriptor socket, Poller& poller) : Shortcut(std::move(socket)), poller_(poller) {}
  ~ShortcutEnd() {
    poller_.Forget(socket());
    wire::HangUp(socket());
  }
  ShortcutEnd(const ShortcutEnd&) = delete;
  ShortcutEnd& operator=(const ShortcutEnd&) = delete;

  // As Poller::WhenReady.
  bool WhenReadable(std::function<void()> task) {
    return poller_.WhenReady(socket(), POLLIN, std::move(task));
  }

 private:
  Poller& poller_;
};

}  // namespace gradpool::server
