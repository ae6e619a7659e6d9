#include "client/restock.h"

#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "client/background.h"
#include "client/pushes.h"

namespace gradpool::client {
namespace {

// The worker draws from its queue meanwhile, so the server must take none of that back.
absl::Status AddToQueues(Handle& handle, const Bookmark& held, const std::shared_ptr<Hand>& hand,
                         const CallOptions& options) {
  std::map<std::string, SpanSet> queues;
  for (auto& [feed, request] : hand->requests) {
    SpanSet kept(request.kept);
    kept.Add(queues[feed->name()] = SpanSet(std::exchange(request.queued, {})));
    request.kept = kept.spans();
  }
  GP_ASSIGN_OR_RETURN(Reported reported, Report(handle, held, 0, *hand, options));
  for (auto& [data, grant] : reported.batches) {
    queues[data].Add(SpanSet(grant.queued));
    grant.queued = queues[data].spans();
  }
  hand->End(reported.batches);
  return absl::OkStatus();
}

}  // namespace

bool Restock::is_idle() const { return !done_.valid() || IsReady(done_); }

void Restock::Begin(const Bookmark& held, int64_t steps) {
  began_ = MonotonicNow();
  {
    MutexLock lock(handle_.mu);
    for (const auto& [name, feed] : handle_.feeds) feed->Stock(steps);
  }
  done_ = std::async(std::launch::async, AddToQueues, std::ref(handle_), held, TakeHand(handle_),
                     InBackground(is_cancelled_));
}

absl::Status Restock::Await(const CallOptions& options) {
  if (!done_.valid()) return absl::OkStatus();
  const absl::Status ready = AwaitReady(done_, options, handle_.connection->options().timeout);
  if (ready.ok()) return done_.get();
  return WithContext(ready, "waiting for the server of model " + Quote(handle_.name));
}

void Restock::Cancel() {
  is_cancelled_ = true;
  if (done_.valid()) done_.get().IgnoreError();
  is_cancelled_ = false;
}

}  // namespace gradpool::client
