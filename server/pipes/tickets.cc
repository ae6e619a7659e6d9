#include "server/pipes/tickets.h"

#include <utility>

#include "base/random.h"
#include "base/system/machine.h"

namespace gradpool::server {

uint64_t Tickets::Issue(OnPipe on_pipe) {
  const uint64_t ticket = RandomId();
  MutexLock lock(mu_);
  issued_[ticket] = std::move(on_pipe);
  return ticket;
}

void Tickets::Revoke(uint64_t ticket) {
  MutexLock lock(mu_);
  issued_.erase(ticket);
}

void Tickets::Redeem(uint64_t ticket, Descriptor socket) {
  OnPipe on_pipe;
  {
    MutexLock lock(mu_);
    if (const auto found = issued_.find(ticket); found != issued_.end()) on_pipe = found->second;
  }
  if (on_pipe && HasDescriptorsToSpare(socket.number())) on_pipe(std::move(socket));
}

}  // namespace gradpool::server
