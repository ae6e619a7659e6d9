// The calls that wait for shard 0 to write a checkpoint, or to take something back from one.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "base/threads/clock.h"
#include "base/threads/mutex.h"
#include "server/saving/checkpointer.h"

namespace gradpool::server {

// Thread-safe. Callbacks run with no lock held.
class Errands {
 public:
  using Errand = Checkpointer::Errand;
  using Do = absl::FunctionRef<absl::StatusOr<CheckpointInfo>(const Errand&)>;

  Errands() : answers_(MonotonicNow()) {}

  // Returns what cancels it, and says whether that was in time.
  std::function<bool()> Add(Errand errand);
  bool empty() const;

  // Does the first, and answers it and all others that wish for the same checkpoint. A retry gets
  // its first answer. False if there is none.
  bool DoFirst(Do work);
  void RefuseAll(const absl::Status& reason);

 private:
  using List = std::list<std::shared_ptr<Errand>>;

  std::optional<CheckpointInfo> EarlierAnswerTo(const Errand& errand)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  mutable Mutex mu_;  // Innermost.
  List waiting_ ABSL_GUARDED_BY(mu_);
  ReplyCache<CheckpointInfo> answers_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool::server
