#include "server/pipes/pipes_end.h"

#include <utility>

#include "base/random.h"
#include "base/status.h"
#include "server/network/poller.h"

namespace gradpool::server {
namespace {

constexpr int kMostMovesAtOnce = 4;

}  // namespace

PipesEnd::PipesEnd(Daemon& daemon, std::function<void()> wake)
    : daemon_(daemon), wake_(std::move(wake)) {
  if (!daemon.options.tls_cert.empty()) key_ = RandomWord();
  ticket_ = daemon.tickets.Issue([arrivals = arrivals_, wake = wake_](Descriptor socket) {
    {
      MutexLock lock(arrivals->mu);
      arrivals->sockets.push_back(std::move(socket));
    }
    wake();
  });
}

PipesEnd::~PipesEnd() {
  daemon_.tickets.Revoke(ticket_);
  for (const wire::Pipe* pipe : all()) daemon_.poller->Forget(pipe->socket());
}

void PipesEnd::Offer(v1::PipesOffer& offer) const {
  offer.set_ticket(ticket_);
  offer.set_key(key_);
}

absl::StatusOr<bool> PipesEnd::Advance() {
  {
    MutexLock lock(arrivals_->mu);
    for (Descriptor& socket : arrivals_->sockets) Add(wire::Pipe::Accept(std::move(socket), key_));
    arrivals_->sockets.clear();
  }
  for (int moves = 0; moves < kMostMovesAtOnce; ++moves) {
    GP_ASSIGN_OR_RETURN(const bool has_moved, Move());
    if (has_moved) continue;
    for (const wire::Pipe* pipe : awaited()) {
      if (!daemon_.poller->WhenReady(pipe->socket(), pipe->awaited(), wake_))
        return absl::UnavailableError("a pipe cannot be watched");
    }
    return false;
  }
  return true;
}

}  // namespace gradpool::server
