#include "server/saving/errands.h"

#include <utility>

namespace gradpool::server {

std::function<bool()> Errands::Add(Errand errand) {
  const auto added = std::make_shared<Errand>(std::move(errand));
  MutexLock lock(mu_);
  waiting_.push_back(added);
  return [this, weak = std::weak_ptr(added)] {
    const auto cancelled = weak.lock();
    MutexLock cancelling(mu_);
    waiting_.remove(cancelled);
    return cancelled != nullptr;
  };
}

bool Errands::empty() const {
  MutexLock lock(mu_);
  return waiting_.empty();
}

std::optional<CheckpointInfo> Errands::EarlierAnswerTo(const Errand& errand) {
  const CheckpointInfo* earlier = answers_.Find(errand.call, MonotonicNow()).value_or(nullptr);
  return earlier != nullptr ? std::optional(*earlier) : std::nullopt;
}

bool Errands::DoFirst(Do work) {
  List batch;
  std::optional<CheckpointInfo> earlier;
  {
    MutexLock lock(mu_);
    if (waiting_.empty()) return false;
    batch.splice(batch.end(), waiting_, waiting_.begin());
    const Errand& first = *batch.front();
    earlier = EarlierAnswerTo(first);
    for (auto next = waiting_.begin(); !earlier && !first.take_back && next != waiting_.end();) {
      const auto other = next++;
      if (!(*other)->take_back && (*other)->tag == first.tag && !EarlierAnswerTo(**other))
        batch.splice(batch.end(), waiting_, other);
    }
  }
  const absl::StatusOr<CheckpointInfo> answer = earlier ? *earlier : work(*batch.front());
  if (answer.ok()) {
    MutexLock lock(mu_);
    for (const auto& errand : batch) answers_.Remember(errand->call, *answer, MonotonicNow());
  }
  for (const auto& errand : batch) errand->done(answer);
  return true;
}

void Errands::RefuseAll(const absl::Status& reason) {
  List refused;
  {
    MutexLock lock(mu_);
    refused.swap(waiting_);
  }
  for (const auto& errand : refused) errand->done(reason);
}

}  // namespace gradpool::server
