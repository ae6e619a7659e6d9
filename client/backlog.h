// Batches that a worker has trained on, and that wait for a later push.
#pragma once

#include <map>
#include <memory>

#include "absl/status/status.h"
#include "client/feed.h"

namespace gradpool::client {

struct Handle;

// Their feeds keep them from other workers until it is destroyed. Not thread-safe.
class Stash {
 public:
  Stash() = default;
  Stash(const Stash&) = delete;
  Stash& operator=(const Stash&) = delete;
  ~Stash();

  bool empty() const { return batches_.empty(); }
  // Takes over the batches that the hand's push would name.
  void Take(Hand& hand);
  void Take(Stash& other);
  // Has a push name them, besides what `requests` name.
  void NameIn(BatchRequests& requests) const;

 private:
  std::map<std::shared_ptr<Feed>, SpanSet> batches_;
};

// What a loader must know of a steady batch or of local steps. A worker that waited for batches
// while it held unpushed ones would wait for itself.
class Backlog {
 public:
  virtual ~Backlog() = default;

  virtual bool empty() const = 0;
  // Pushes it all, and waits until that has counted.
  virtual absl::Status Push(Handle& handle, const CallOptions& options) = 0;
  // The pass has ended on a batch that is in hand, so the next step is to push it all.
  virtual void PushWithNextStep() = 0;
  // For before a loader asks the server, whose answer must not cross another.
  virtual absl::Status AwaitBatches(const CallOptions& /*options*/) { return absl::OkStatus(); }
  // The job may have moved on while this worker was idle.
  virtual absl::Status CatchUp(const Bookmark& /*job*/, bool /*is_epoch_counted*/,
                               const CallOptions& /*options*/) {
    return absl::OkStatus();
  }
};

}  // namespace gradpool::client
