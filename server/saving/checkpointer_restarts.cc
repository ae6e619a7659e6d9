// How the checkpointer has its cluster recover, and stop.
#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "base/text/log.h"
#include "server/cluster/notes.h"
#include "server/failover/member.h"
#include "server/saving/checkpoint_thread.h"

namespace gradpool::server {
namespace {

// For a last checkpoint, or a recovery, that has failed.
constexpr absl::Duration kTryAgainAfter = absl::Seconds(2);

}  // namespace

absl::Status CheckpointThread::Stop(const Departure& departure) {
  Change([this] {
    mu_.AssertHeld();
    stopping_ = true;
  });
  if (thread_.joinable()) thread_.join();
  const auto reason = [&] {
    return departure.for_good || !saves_ ? ShuttingDown() : Retryable(ShuttingDown());
  };
  if (!departure.is_superseded) Seal(reason());
  while (!IsFinal(sealed_) && departure.is_patient()) {
    RefuseStops();
    absl::SleepFor(kLookAgainAfter);
    if (Locked([this] {
          mu_.AssertHeld();
          return ShouldSealAgain();
        }))
      Seal(reason());
  }
  folders_.Close();
  Change([this] {
    mu_.AssertHeld();
    has_stopped_ = true;
  });
  AllowStops();
  if (departure.for_good) {
    v1::Chore stop;
    stop.set_stop(true);
    chores_.Tell(std::move(stop));
  }
  daemon_.registry.Clear(reason());
  return fatal_.ok() ? sealed_ : fatal_;
}

void CheckpointThread::OnRestart(int shard) {
  Change([&] {
    mu_.AssertHeld();
    const bool was_expected = leaving_.erase(shard) > 0 || !is_serving_;
    Log(was_expected && saves_ ? LogLevel::kInfo : LogLevel::kWarning,
        daemon_.peers->NameOf(shard) + " has restarted, so all shards " +
            (saves_ ? "return to the newest checkpoint" : "start empty, as they save nothing"));
    must_recover_ = true;
  });
}

void CheckpointThread::OnBroken(uint64_t model) {
  Log(LogLevel::kError,
      saves_ ? "a model is half changed, so the server returns to the newest checkpoint"
             : "a model is half changed and is deleted, as the server saves nothing");
  Change([&] {
    mu_.AssertHeld();
    must_recover_ |= saves_;
    if (!saves_) broken_.insert(model);
    // Or a call that came before this thread woke would fail on the model, and not wait for it.
    if (saves_) daemon_.registry.Refuse(NotNow("the cluster is recovering"));
  });
}

void CheckpointThread::OnPromoted(bool has_state) {
  if (!has_state) return;
  Change([this] {
    mu_.AssertHeld();
    is_serving_ = must_find_last_ = true;
    if (!saves_) return;
    schedule_.Start(MonotonicNow());
    daemon_.touched = true;
  });
}

void CheckpointThread::OnLoss(const Loss& loss) {
  Change([&] {
    mu_.AssertHeld();
    for (const int shard : loss.shards) {
      if (leaving_.erase(shard) > 0 || !is_serving_ || loss.was_saved) continue;
      Log(LogLevel::kWarning,
          absl::StrFormat("shard %d has lost its state, so all shards %s", shard,
                          saves_ ? "return to the newest checkpoint" : "start empty"));
    }
    must_recover_ = true;
    loss_ = loss;
  });
}

void CheckpointThread::StopIfSaved(Stopped done) {
  const bool is_too_late = Locked([&] {
    mu_.AssertHeld();
    stops_.push_back(std::move(done));
    changed_.NotifyAll();
    return has_stopped_;
  });
  if (is_too_late) AllowStops();
}

void CheckpointThread::FindLast() {
  const auto all = checkpoint::ListCheckpoints(path_);
  MutexLock lock(mu_);
  if (!all.ok() || all->empty() || !all->front().manifest.ok()) return;
  last_ = all->front();
  // The period runs from the last primary's checkpoint, or each failover would put the next off.
  schedule_.Start(MonotonicNow() - std::max(absl::Now() - last_->written, absl::ZeroDuration()));
}

void CheckpointThread::RecoverOrTryAgain() {
  const absl::Status status = Recover();
  // A server that has held this state once lacks memory or descriptors only for a while.
  if (!absl::IsResourceExhausted(status) || !has_served_) {
    fatal_ = status;
    return;
  }
  Log(LogLevel::kError, std::string(status.message()));
  MutexLock lock(mu_);
  must_recover_ = true;
  changed_.WaitFor(mu_, kTryAgainAfter);
}

absl::Status CheckpointThread::Recover() {
  const absl::Status reason = NotNow("the cluster is starting or recovering");
  daemon_.registry.Clear(reason);
  StopServing(reason);
  sealed_ = absl::OkStatus();
  const uint64_t generation = Locked([this] {
    mu_.AssertHeld();
    must_recover_ = false;
    return loss_.generation;
  });
  const KeepWaiting keep_waiting = [this] {
    MutexLock lock(mu_);
    must_recover_ |= stopping_ || !leaving_.empty() || !stops_.empty();
    return must_recover_ ? absl::CancelledError("it was interrupted") : absl::OkStatus();
  };
  const absl::StatusOr<Folders::Restored> restored = folders_.Restore(keep_waiting);
  if (!keep_waiting().ok()) return absl::OkStatus();
  GP_RETURN_IF_ERROR(restored.status());

  if (restored->from)
    Log(LogLevel::kInfo, absl::StrFormat("restored checkpoint %d", restored->from->number));
  daemon_.touched = false;
  daemon_.registry.Reopen(restored->objects);
  if (daemon_.member != nullptr) daemon_.member->NoteRestored(generation);
  has_served_ = true;
  MutexLock lock(mu_);
  last_ = restored->from;
  is_serving_ = true;
  if (saves_) schedule_.Start(MonotonicNow());
  return absl::OkStatus();
}

void CheckpointThread::DeleteBroken() {
  const std::set<uint64_t> broken = Locked([this] {
    mu_.AssertHeld();
    return std::exchange(broken_, {});
  });
  for (const auto& [name, hosted] : daemon_.registry.All()) {
    for (const uint64_t identity : broken) daemon_.registry.DeleteModel(name, identity);
  }
}

bool CheckpointThread::StopServing(const absl::Status& reason) {
  const bool was_whole = Locked([this] {
    mu_.AssertHeld();
    return std::exchange(is_serving_, false) && !must_recover_;
  });
  errands_.RefuseAll(reason);
  return was_whole;
}

bool CheckpointThread::Seal(const absl::Status& reason) {
  daemon_.registry.Close(reason);
  const bool was_serving = StopServing(reason);
  if (saves_ && (was_serving || !IsFinal(sealed_))) sealed_ = SaveForTheLastTime();
  seal_again_at_ = MonotonicNow() + kTryAgainAfter;
  v1::Chore chore;
  cluster::Encode(sealed_, *chore.mutable_sealed());
  chores_.Tell(std::move(chore));
  return was_serving;
}

absl::Status CheckpointThread::SaveForTheLastTime() {
  absl::Status saved = Save("").status();
  if (saved.ok()) return saved;
  const std::optional<checkpoint::Listed> last = Locked([this] {
    mu_.AssertHeld();
    return last_;
  });
  // A failure other than a full disk may have taken the last checkpoint too.
  const bool is_last_safe =
      absl::IsResourceExhausted(saved) || (last && folders_.IsSurelyNewest(*last));
  if (!daemon_.registry.is_paused() && (is_last_safe || daemon_.registry.All().empty()) &&
      !HasChanged())
    return absl::OkStatus();
  MutexLock lock(mu_);
  if (must_recover_ && loss_.was_saved) return absl::OkStatus();
  return must_recover_ ? absl::DataLossError(saved.message())
                       : absl::UnavailableError(saved.message());
}

bool CheckpointThread::ShouldSealAgain() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
  if (IsFinal(sealed_)) return false;
  return must_recover_ || (MonotonicNow() >= seal_again_at_ && IsWhole());
}

void CheckpointThread::SealForAFollower() {
  std::string who;
  for (const int shard : Locked([this] {
         mu_.AssertHeld();
         return leaving_;
       }))
    who += (who.empty() ? " of " : " and ") + daemon_.peers->NameOf(shard);
  Seal(NotNow("a shard is shutting down, and the cluster waits for the return" + who));
}

void CheckpointThread::TryToStop() {
  daemon_.pending_stop.Begin();
  const bool was_serving = Seal(Retryable(ShuttingDown()));
  if (IsFinal(sealed_)) {
    daemon_.registry.Close(ShuttingDown());
    daemon_.pending_stop.End(ShuttingDown(), /*stops=*/true);
    Change([this] {
      mu_.AssertHeld();
      stopping_ = true;
    });
    return AllowStops();
  }
  if (was_serving) {
    // A follower that has begun to leave meanwhile has it sealed again.
    daemon_.registry.Reopen(daemon_.registry.All());
    Change([this] {
      mu_.AssertHeld();
      is_serving_ = true;
    });
  }
  daemon_.pending_stop.End(NotNow("a stop was called off"), /*stops=*/false);
  RefuseStops();
  if (was_serving) sealed_ = absl::OkStatus();
}

std::vector<Checkpointer::Stopped> CheckpointThread::TakeStops() {
  MutexLock lock(mu_);
  return std::exchange(stops_, {});
}

void CheckpointThread::AllowStops() {
  for (Stopped& done : TakeStops()) {
    daemon_.request_stop(
        [done = std::move(done)](const absl::Status& saved) { done(StoppedUnsaved(saved)); });
  }
}

void CheckpointThread::RefuseStops() {
  for (const Stopped& done : TakeStops()) {
    done(
        FailedPrecondition("the server stays up, since it has steps that it cannot save: %s. "
                           "Mend that, or lose them with `gradpool stop --force`",
                           sealed_.message()));
  }
}

}  // namespace gradpool::server
