#include "server/calls/deposits.h"

#include <utility>

namespace gradpool::server {
namespace {

constexpr absl::Duration kDepositLifetime = absl::Minutes(5);

}  // namespace

void Deposits::Put(uint64_t id, Deposit deposit) {
  const auto drop = [weak = weak_from_this(), id] {
    if (const auto self = weak.lock()) self->Take(id);
  };
  Entry entry = {std::move(deposit), clock_.At(clock_.Now() + kDepositLifetime, drop)};
  {
    MutexLock lock(mu_);
    std::swap(entries_[id], entry);
  }
  // Releasing a charge may run other calls, so what was replaced goes with no lock held.
  if (entry.expiry != 0) clock_.Cancel(entry.expiry);
}

std::optional<Deposit> Deposits::Take(uint64_t id) {
  decltype(entries_)::node_type found;
  {
    MutexLock lock(mu_);
    found = entries_.extract(id);
  }
  if (!found) return std::nullopt;
  clock_.Cancel(found.mapped().expiry);
  return std::move(found.mapped().deposit);
}

}  // namespace gradpool::server
