// Sharing out batches and tasks, and the workers that wait for them.
#include <algorithm>
#include <utility>

#include "base/text/text.h"
#include "model/hosted_model.h"
#include "spec/validation.h"

namespace gradpool {

Bookmark HostedModel::bookmark() const { return {incarnation(), published_, bulletin_.revision()}; }

BatchGrant HostedModel::Deal(const std::string& worker, const std::string& data,
                             const BatchRequest& request, bool is_out, absl::Time now) {
  const int64_t workers = std::max({roster_.num_holders(), settings_.quorum.value_or(1),
                                    round_.is_first ? round_.start_quorum : 1});
  return ledger_.Open(data, request.dataset).Exchange(worker, request, workers, is_out, now);
}

BatchGrants HostedModel::DealAfterPush(const std::string& worker, const BatchRequests& requests,
                                       absl::Time now) {
  BatchGrants grants;
  // What a dead worker was given would be in nobody's hands until it was missed.
  if (requests.empty() || !roster_.IsPresent(worker, settings_.lease, now)) return grants;
  for (const auto& [data, request] : requests) {
    if (ledger_.Check(data, request).ok()) grants[data] = Deal(worker, data, request, false, now);
  }
  return grants;
}

WaitId HostedModel::TakeBatches(BatchesRequest request, Callback<TakenBatches> done) {
  const std::string worker = request.worker;
  const auto what = absl::StrFormat("epoch %d of %s lacks only batches that others hold",
                                    request.batches.epoch, Quote(request.data));
  return AwaitIdly(worker, what, std::move(done),
                   [this, request = std::move(request)](absl::Time now) {
                     mu_.AssertHeld();
                     return TryBatches(request, now);
                   });
}

absl::StatusOr<std::optional<TakenBatches>> HostedModel::TryBatches(const BatchesRequest& request,
                                                                    absl::Time now) {
  const auto& [worker, data, batches, unpushed, wait] = request;
  GP_RETURN_IF_ERROR(ledger_.Check(data, batches));
  ExpireReaders(now);
  awaited_.erase(worker);
  TakenBatches taken = {BatchOutcome::kGranted, Deal(worker, data, batches, true, now), bookmark()};
  if (!taken.grant.queued.empty() || batches.wanted == 0) return taken;

  const Book& book = ledger_.Open(data, batches.dataset);
  if (unpushed) {
    const bool is_fresh = core_.IsFresh({unpushed->incarnation, unpushed->step}) &&
                          unpushed->step <= published_ &&
                          book.readers().at(worker).kept.Contains(SpanSet(batches.kept));
    taken.outcome = is_fresh ? BatchOutcome::kAwaited : BatchOutcome::kStale;
    if (is_fresh) {
      roster_.GiveLease(worker);
      awaited_.insert(worker);
    }
  } else if (book.IsCounted(batches)) {
    taken.outcome = BatchOutcome::kCounted;
  } else if (wait) {
    // Or two workers could each wait for what the other has prefetched of another dataset.
    ledger_.FreeQueued(worker);
    return std::nullopt;
  } else {
    taken.outcome = BatchOutcome::kBusy;
  }
  return taken;
}

absl::Time HostedModel::ExpireReaders(absl::Time now) {
  return ledger_.Expire(
      [&](const std::string& worker, absl::Time last_asked) {
        mu_.AssertHeld();
        return std::min(roster_.PresentUntil(worker, settings_.lease, now),
                        last_asked + settings_.max_idle);
      },
      now);
}

bool HostedModel::AwaitsATail() {
  std::erase_if(awaited_, [&](const std::string& name) {
    mu_.AssertHeld();
    const Worker* worker = roster_.Find(name);
    return worker == nullptr || !worker->holds_lease;
  });
  return std::ranges::any_of(awaited_, [&](const std::string& name) {
    mu_.AssertHeld();
    const Worker& worker = *roster_.Find(name);
    return worker.waits == 0 && (settings_.repeat_pushes || !worker.pushed);
  });
}

bool HostedModel::WasUndone(const Bookmark& weights) const {
  return weights.incarnation != 0 && weights.incarnation != incarnation() &&
         weights.step > published_;
}

WaitId HostedModel::BeginTask(TaskRequest request, bool wait, Callback<TaskClaim> done) {
  const std::string worker = request.worker;
  const std::string what =
      absl::StrFormat("another worker is doing the task %s", Quote(request.key));
  const absl::Time began = runtime_.clock.Now();
  using Attempt = absl::StatusOr<std::optional<TaskClaim>>;
  return AwaitIdly(
      worker, what, std::move(done),
      [this, request = std::move(request), wait, began](absl::Time now) -> Attempt {
        mu_.AssertHeld();
        if (WasUndone(request.since)) return TaskClaim{false, bookmark()};
        const auto is_present = [&](const std::string& holder) {
          mu_.AssertHeld();
          return roster_.IsPresent(holder, settings_.lease, now);
        };
        GP_ASSIGN_OR_RETURN(const std::string holder,
                            claims_.BeginTask(request.key, request.worker, is_present));
        const absl::Time patience_ends = began + settings_.max_idle;
        if (holder.empty() || holder == request.worker || !wait || now >= patience_ends) {
          return TaskClaim{holder == request.worker, bookmark()};
        }
        alarm_.NoLaterThan(
            std::min(patience_ends, roster_.PresentUntil(holder, settings_.lease, now)));
        return std::nullopt;
      });
}

absl::Status HostedModel::EndTask(const CallId& call, const TaskRequest& request,
                                  bool is_finished) {
  StrandLock lock(mu_, strand_);
  GP_RETURN_IF_ERROR(closed_);
  const absl::Time now = runtime_.clock.Now();
  return changes_.Once(call, now, [&]() -> absl::Status {
    mu_.AssertHeld();
    if (is_finished && !WasUndone(request.since)) {
      GP_RETURN_IF_ERROR(claims_.FinishTask(request.key, published_));
    } else {
      claims_.AbandonTask(request.key, request.worker);
    }
    Advance(now);
    return absl::OkStatus();
  });
}

template <typename T, typename Attempt>
WaitId HostedModel::AwaitIdly(const std::string& worker, std::string what, Callback<T> done,
                              Attempt attempt) {
  StrandLock lock(mu_, strand_);
  const absl::Time now = runtime_.clock.Now();
  absl::Status status = ValidateName(worker, "a worker's name");
  status.Update(CheckRoomFor(worker, now));
  if (!status.ok()) {
    strand_.Queue([done = std::move(done), status] { done(status); });
    return 0;
  }
  auto settle = [this, done = std::move(done), attempt = std::move(attempt)](absl::Time now) {
    mu_.AssertHeld();
    absl::StatusOr<std::optional<T>> answer = closed_.ok() ? attempt(now) : closed_;
    if (answer.ok() && !*answer) return false;
    strand_.Queue([done, answer = std::move(answer)] {
      answer.ok() ? done(**answer) : done(answer.status());
    });
    return true;
  };
  Hear(worker, now);
  WaitId wait = 0;
  if (!settle(now)) {
    roster_.BeginWait(worker);
    idlers_.emplace(wait = ++last_wait_, Idler{worker, std::move(what), std::move(settle)});
  }
  Advance(now);
  return wait;
}

void HostedModel::WakeIdlers(absl::Time now) {
  if (idlers_.empty()) return;
  for (auto next = idlers_.begin(); next != idlers_.end();) {
    const auto entry = next++;
    const std::string& worker = entry->second.worker;
    // The call of a worker that has died may outlast it, and must be given nothing.
    const bool is_gone = closed_.ok() && now < roster_.Find(worker)->gone_until;
    if (is_gone) continue;
    roster_.Hear(worker, now);
    if (!entry->second.settle(now)) continue;
    roster_.EndWait(worker, published_, now);
    idlers_.erase(entry);
  }
  if (!idlers_.empty()) alarm_.NoLaterThan(ExpireReaders(now));
}

std::string HostedModel::ExplainIdler(WaitId wait) {
  MutexLock lock(mu_);
  const auto idler = idlers_.find(wait);
  const std::string what = idler == idlers_.end() ? "" : idler->second.what + "; ";
  return what + ExplainLocked(runtime_.clock.Now());
}

}  // namespace gradpool
