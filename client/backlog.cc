#include "client/backlog.h"

#include <utility>

namespace gradpool::client {

Stash::~Stash() {
  for (const auto& [feed, spans] : batches_) feed->Release(spans);
}

void Stash::Take(Hand& hand) {
  for (auto& [feed, request] : hand.requests) {
    if (!request.trained.empty()) batches_[feed].Add(SpanSet(std::exchange(request.trained, {})));
  }
}

void Stash::Take(Stash& other) {
  for (const auto& [feed, spans] : std::exchange(other.batches_, {})) batches_[feed].Add(spans);
}

void Stash::NameIn(BatchRequests& requests) const {
  for (const auto& [feed, spans] : batches_) {
    const BatchRequest bare = {.dataset = feed->dataset(), .only_trained = true};
    BatchRequest& request = requests.try_emplace(feed->name(), bare).first->second;
    SpanSet trained(request.trained);
    SpanSet kept(request.kept);
    trained.Add(spans);
    kept.Remove(spans);
    request.trained = trained.spans();
    request.kept = kept.spans();
  }
}

}  // namespace gradpool::client
