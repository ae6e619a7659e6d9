#pragma once

#include <atomic>

#include "absl/status/status.h"
#include "wire/network/address.h"
#include "wire/security/pem.h"

namespace gradpool::wire {

// Finds out whether TLS is why gRPC cannot connect, which gRPC reports as it does a server that is
// restarting. It shakes hands by itself, and sends no token.
//
// Returns Unauthenticated, with the cause, only if the server's own answers prove one. It takes a
// few seconds at most, ends soon after `cancelled`, and needs a thread of its own.
absl::Status ProbeTls(const Address& address, bool uses_tls, const Pems& pems,
                      const std::atomic<bool>& cancelled);

}  // namespace gradpool::wire
