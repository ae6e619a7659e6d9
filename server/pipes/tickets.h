// Leads each new pipe to the stream that offered it.
#pragma once

#include <cstdint>
#include <functional>

#include "absl/container/flat_hash_map.h"
#include "base/system/descriptor.h"
#include "base/threads/mutex.h"

namespace gradpool::server {

// Thread-safe.
class Tickets {
 public:
  using OnPipe = std::function<void(Descriptor)>;

  // Only for a client that has passed the gate. `on_pipe` may still run just after Revoke.
  uint64_t Issue(OnPipe on_pipe);
  void Revoke(uint64_t ticket);
  // Closes the socket if the ticket is unknown, or if descriptors are short.
  void Redeem(uint64_t ticket, Descriptor socket);

 private:
  Mutex mu_;
  absl::flat_hash_map<uint64_t, OnPipe> issued_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool::server
