// Has a forked child let go of its parent's connections to servers. While it has copies they stay
// open, and a server does not hear that the parent has died.
//
// gRPC does not say which descriptors are a channel's, and an address cannot tell them from other
// connections through the same proxy. So ours are known by a timeout of an unlikely length.
#pragma once

#include "base/system/descriptor.h"

namespace gradpool::wire {

// Give it to a client's channel as the keepalive timeout, which gRPC makes the TCP_USER_TIMEOUT of
// each socket before it connects. It is a whole number of the kernel's ticks, so it reads back as
// set.
inline constexpr int kMarkingTimeoutMs = 20'140;

// Marks a Unix socket. Requires that it never blocks, since the mark is its timeout for sending.
void MarkAsConnection(const Descriptor& socket);

// Puts an unconnected socket in place of each marked one, so that the number stays taken for
// whatever owns it. The parent's connections are not affected. Async-signal-safe. It does nothing
// without /proc, or if no more descriptors can be opened.
void ReleaseInheritedConnections();

}  // namespace gradpool::wire
