#include "server/saving/checkpointer.h"

#include <algorithm>
#include <set>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "base/retry.h"
#include "base/text/log.h"
#include "base/text/text.h"
#include "server/cluster/leader.h"
#include "server/failover/member.h"
#include "server/saving/errands.h"
#include "server/saving/folders.h"
#include "server/saving/save_schedule.h"

namespace gradpool::server {
namespace {

// A checkpoint is given up when a shard has been silent for this long.
constexpr absl::Duration kSilenceThatEndsACheckpoint = absl::Seconds(10);
constexpr absl::Duration kLookAgainAfter = absl::Milliseconds(100);
// For a last checkpoint, or a recovery, that has failed.
constexpr absl::Duration kTryAgainAfter = absl::Seconds(2);

absl::Status NotNow(const std::string& why) { return Retryable(absl::UnavailableError(why)); }

absl::Status SavesNothing() {
  return FailedPrecondition("the server saves nothing; start it with --data-dir");
}

class CheckpointThread final : public Checkpointer {
 public:
  CheckpointThread(Daemon& daemon, Disk disk, std::function<void()> give_up)
      : daemon_(daemon),
        saves_(disk.folder() != nullptr),
        path_(saves_ ? disk.folder()->path() : ""),
        give_up_(std::move(give_up)),
        chores_(daemon),
        folders_(daemon, chores_, std::move(disk)),
        schedule_(daemon.options.checkpoint_every) {}

  absl::Status Begin() {
    daemon_.checkpointer = this;
    daemon_.leader = cluster::Leader::Create(
        daemon_.shard.count, daemon_.runtime.clock, daemon_.options.stall_timeout,
        [peers = daemon_.peers](int shard, const v1::Note& note) { peers->Send(shard, note); });
    if (daemon_.member != nullptr) {
      MutexLock lock(mu_);
      must_recover_ = false;
      return absl::OkStatus();
    }
    daemon_.registry.Clear(NotNow("the cluster is starting"));
    // With no other shard to wait for, a folder that cannot be restored fails the start itself.
    return daemon_.shard.count == 1 ? Recover() : absl::OkStatus();
  }

  void Start() override {
    thread_ = std::thread([this] { Run(); });
  }

  absl::Status Stop(const Departure& departure) override {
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

  void OnNote(int shard, const v1::Note& note) override {
    if (note.has_done()) return chores_.Receive(shard, note.done());
    if (note.has_broken()) return OnBroken(note.model());
    if (!note.has_leaving()) return daemon_.leader->Receive(shard, note);
    Change([&] {
      mu_.AssertHeld();
      leaving_.insert(shard);
      must_seal_ = true;
    });
  }

  void OnRestart(int shard) override {
    Change([&] {
      mu_.AssertHeld();
      const bool was_expected = leaving_.erase(shard) > 0 || !is_serving_;
      Log(was_expected && saves_ ? LogLevel::kInfo : LogLevel::kWarning,
          daemon_.peers->NameOf(shard) + " has restarted, so all shards " +
              (saves_ ? "return to the newest checkpoint" : "start empty, as they save nothing"));
      must_recover_ = true;
    });
  }

  void OnBroken(uint64_t model) override {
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

  void OnPromoted(bool has_state) override {
    if (!has_state) return;
    Change([this] {
      mu_.AssertHeld();
      is_serving_ = must_find_last_ = true;
      if (!saves_) return;
      schedule_.Start(MonotonicNow());
      daemon_.touched = true;
    });
  }

  void OnLoss(uint64_t generation, const std::vector<int>& shards) override {
    Change([&] {
      mu_.AssertHeld();
      for (const int shard : shards) {
        if (leaving_.erase(shard) > 0 || !is_serving_) continue;
        Log(LogLevel::kWarning,
            absl::StrFormat("shard %d has lost its state, so all shards %s", shard,
                            saves_ ? "return to the newest checkpoint" : "start empty"));
      }
      must_recover_ = true;
      lost_in_ = generation;
    });
  }

  absl::StatusOr<std::function<bool()>> Request(Errand errand) override {
    if (!saves_) return SavesNothing();
    MutexLock lock(mu_);
    // Under the lock, so that no request slips in behind those that a closing refuses.
    GP_RETURN_IF_ERROR(daemon_.registry.status());
    changed_.NotifyAll();
    return errands_.Add(std::move(errand));
  }

  void Soon() override {
    Change([this] {
      mu_.AssertHeld();
      if (saves_) schedule_.WantInterim();
      daemon_.touched = true;
    });
  }

  void StopIfSaved(Stopped done) override {
    const bool is_too_late = Locked([&] {
      mu_.AssertHeld();
      stops_.push_back(std::move(done));
      changed_.NotifyAll();
      return has_stopped_;
    });
    if (is_too_late) AllowStops();
  }

  absl::StatusOr<std::vector<CheckpointInfo>> List() const override {
    if (!saves_) return SavesNothing();
    GP_ASSIGN_OR_RETURN(const auto all, checkpoint::ListCheckpoints(path_));
    return checkpoint::InfoOf(all);
  }

  Report report() const override {
    Report report;
    if (const absl::Status closed = daemon_.registry.status(); !closed.ok())
      report.warnings.emplace_back(closed.message());
    if (std::string trouble = Trouble(); !trouble.empty())
      report.warnings.push_back(std::move(trouble));
    MutexLock lock(mu_);
    if (last_) report.last = InfoOf(*last_);
    report.failures = failures_;
    if (!last_failure_.ok()) report.warnings.emplace_back(last_failure_.message());
    return report;
  }

  std::string Explain() const override {
    const std::string missing = chores_.Missing();
    return "the checkpoint is not yet durable" + (missing.empty() ? "" : " on " + missing);
  }

 private:
  using Duty = void (CheckpointThread::*)();

  std::string Trouble() const { return daemon_.peers->Trouble(); }

  // Whether a checkpoint could be written now.
  bool IsWhole() const { return Trouble().empty() && !daemon_.registry.is_paused(); }

  template <typename Read>
  auto Locked(Read read) const -> decltype(read()) {
    MutexLock lock(mu_);
    return read();
  }

  void Change(absl::FunctionRef<void()> change) {
    MutexLock lock(mu_);
    change();
    changed_.NotifyAll();
  }

  void Run() {
    while (const Duty duty = NextDuty()) {
      (this->*duty)();
      if (!fatal_.ok()) return give_up_();
    }
  }

  // Null once the server is stopping.
  Duty NextDuty() {
    MutexLock lock(mu_);
    while (!stopping_) {
      if (std::exchange(must_find_last_, false) && saves_) return &CheckpointThread::FindLast;
      if (!stops_.empty()) return &CheckpointThread::TryToStop;
      if (std::exchange(must_seal_, false)) return &CheckpointThread::SealForAFollower;
      if (must_recover_ && leaving_.empty()) return &CheckpointThread::RecoverOrTryAgain;
      if (ShouldSealAgain()) return &CheckpointThread::SealForAFollower;
      if (!broken_.empty()) return &CheckpointThread::DeleteBroken;
      const absl::Duration left =
          errands_.empty() ? schedule_.next() - MonotonicNow() : absl::ZeroDuration();
      const bool is_due = left <= absl::ZeroDuration();
      if (is_serving_ && is_due && IsWhole()) return &CheckpointThread::SaveOrRunErrand;
      changed_.WaitFor(mu_, is_serving_ && !is_due ? left : kLookAgainAfter);
    }
    return nullptr;
  }

  // ---- Recovering ----

  // For a daemon that has taken over, and whose folder its primary has filled.
  void FindLast() {
    const auto all = checkpoint::ListCheckpoints(path_);
    MutexLock lock(mu_);
    if (all.ok() && !all->empty() && all->front().manifest.ok()) last_ = all->front();
  }

  void RecoverOrTryAgain() {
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

  // Fails if the server cannot go on. One that was only interrupted is due again.
  absl::Status Recover() {
    const absl::Status reason = NotNow("the cluster is starting or recovering");
    daemon_.registry.Clear(reason);
    StopServing(reason);
    sealed_ = absl::OkStatus();
    const uint64_t generation = Locked([this] {
      mu_.AssertHeld();
      must_recover_ = false;
      return lost_in_;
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

  void DeleteBroken() {
    const std::set<uint64_t> broken = Locked([this] {
      mu_.AssertHeld();
      return std::exchange(broken_, {});
    });
    for (const auto& [name, hosted] : daemon_.registry.All()) {
      for (const uint64_t identity : broken) daemon_.registry.DeleteModel(name, identity);
    }
  }

  // ---- Stopping ----

  // Returns whether it was serving a state that all shards still have. The registry is closed.
  bool StopServing(const absl::Status& reason) {
    const bool was_whole = Locked([this] {
      mu_.AssertHeld();
      return std::exchange(is_serving_, false) && !must_recover_;
    });
    errands_.RefuseAll(reason);
    return was_whole;
  }

  // Ends the training, tries to save its last step unless that is done, and tells the other shards
  // how that went. Returns whether it was serving.
  bool Seal(const absl::Status& reason) {
    daemon_.registry.Close(reason);
    const bool was_serving = StopServing(reason);
    if (saves_ && (was_serving || !IsFinal(sealed_))) sealed_ = SaveForTheLastTime();
    seal_again_at_ = MonotonicNow() + kTryAgainAfter;
    v1::Chore chore;
    cluster::Encode(sealed_, *chore.mutable_sealed());
    chores_.Tell(std::move(chore));
    return was_serving;
  }

  // DataLoss only if what was not saved is gone, and never for a disk's own errors.
  absl::Status SaveForTheLastTime() {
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
    return must_recover_ ? absl::DataLossError(saved.message())
                         : absl::UnavailableError(saved.message());
  }

  bool ShouldSealAgain() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (IsFinal(sealed_)) return false;
    return must_recover_ || (MonotonicNow() >= seal_again_at_ && IsWhole());
  }

  void SealForAFollower() {
    std::string who;
    for (const int shard : Locked([this] {
           mu_.AssertHeld();
           return leaving_;
         }))
      who += (who.empty() ? " of " : " and ") + daemon_.peers->NameOf(shard);
    Seal(NotNow("a shard is shutting down, and the cluster waits for the return" + who));
  }

  void TryToStop() {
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

  std::vector<Stopped> TakeStops() {
    MutexLock lock(mu_);
    return std::exchange(stops_, {});
  }

  void AllowStops() {
    for (Stopped& done : TakeStops()) {
      daemon_.request_stop(
          [done = std::move(done)](const absl::Status& saved) { done(StoppedUnsaved(saved)); });
    }
  }

  void RefuseStops() {
    for (const Stopped& done : TakeStops()) {
      done(
          FailedPrecondition("the server stays up, since it has steps that it cannot save: %s. "
                             "Mend that, or lose them with `gradpool stop --force`",
                             sealed_.message()));
    }
  }

  // ---- Saving ----

  bool HasChanged() const {
    std::map<std::string, int64_t> saved;
    {
      MutexLock lock(mu_);
      if (last_) saved = last_->steps;
    }
    // A deadline may end a step with no call to show for it.
    return daemon_.touched || std::ranges::any_of(daemon_.registry.All(), [&](const auto& entry) {
             const auto model = AsModel(entry.second);
             return model.ok() && (*model)->Inspect(&Job::published) != saved[entry.first];
           });
  }

  void SaveOrRunErrand() {
    const auto run = [this](const Errand& errand) {
      return errand.take_back ? TakeBack(*errand.take_back) : Save(errand.tag);
    };
    if (errands_.DoFirst(run)) return;
    bool has_failed = false;
    const bool is_interim = Locked([&] {
      mu_.AssertHeld();
      has_failed = !last_failure_.ok();
      const bool is_regular = schedule_.IsRegularDue(MonotonicNow());
      schedule_.Begin(MonotonicNow(), !is_regular);
      return !is_regular;
    });
    if (HasChanged() || has_failed) Save("", is_interim).IgnoreError();
  }

  absl::StatusOr<CheckpointInfo> TakeBack(const checkpoint::Wish& wish) {
    const auto save_what_it_replaces = [&] {
      const bool exists = daemon_.registry.Find(wish.name).ok();
      return exists ? Save("", /*is_interim=*/true).status() : absl::OkStatus();
    };
    GP_ASSIGN_OR_RETURN(const checkpoint::Listed source,
                        folders_.TakeBack(wish, WhileShardsAnswer(), save_what_it_replaces));
    daemon_.touched = true;
    Log(LogLevel::kWarning,
        absl::StrFormat("%s was taken back to step %d, from checkpoint %d", Quote(wish.name),
                        source.steps.at(wish.name), source.number));
    const absl::Status saved = Save("", /*is_interim=*/true).status();
    GP_RETURN_IF_ERROR(WithContext(saved, "it has been taken back, but a restart would undo that"));
    return InfoOf(source);
  }

  KeepWaiting WhileShardsAnswer() const {
    const auto generation_now = [member = daemon_.member] {
      return member != nullptr ? member->generation() : 0;
    };
    return [this, began = MonotonicNow(), generation_now, generation = generation_now()] {
      if (daemon_.registry.is_paused() || generation_now() != generation)
        return failover::FailingOver();
      const std::string trouble = daemon_.peers->Trouble(kSilenceThatEndsACheckpoint, began);
      MutexLock lock(mu_);
      if (must_recover_) return NotNow("a shard has restarted");
      return trouble.empty() ? absl::OkStatus() : NotNow(trouble);
    };
  }

  absl::StatusOr<CheckpointInfo> Save(const std::string& tag, bool is_interim = false) {
    const absl::Time began = MonotonicNow();
    bool was_touched = false;
    Change([&] {
      mu_.AssertHeld();
      schedule_.Begin(began, is_interim);
      was_touched = daemon_.touched.exchange(false);
    });
    const absl::StatusOr<checkpoint::Listed> saved =
        folders_.Save(tag, is_interim, WhileShardsAnswer());
    const absl::Duration took = MonotonicNow() - began;
    saved.ok() ? Log(LogLevel::kInfo, absl::StrFormat("wrote checkpoint %d in %s", saved->number,
                                                      FormatSeconds(took)))
               : Log(daemon_.member != nullptr && IsRetryable(saved.status()) ? LogLevel::kInfo
                                                                              : LogLevel::kError,
                     std::string(saved.status().message()));

    MutexLock lock(mu_);
    schedule_.End(began, took);
    // A failover says nothing of the disks, and the checkpoint is written again at once.
    if (daemon_.member != nullptr && IsRetryable(saved.status())) {
      schedule_.WantInterim();
      daemon_.touched = true;
      return saved.status();
    }
    last_failure_ = saved.status();
    if (saved.ok()) return InfoOf(*(last_ = *saved));
    ++failures_;
    if (was_touched) daemon_.touched = true;
    return saved.status();
  }

  Daemon& daemon_;
  const bool saves_;
  const std::string path_;
  const std::function<void()> give_up_;
  Chores chores_;
  Errands errands_;
  std::thread thread_;

  // These belong to the thread, and once it has ended to Stop.
  Folders folders_;
  bool has_served_ = false;
  // How the last checkpoint before a shutdown went. Until that is final, steps are still unsaved.
  absl::Status sealed_;
  absl::Time seal_again_at_;
  absl::Status fatal_;

  mutable Mutex mu_;  // Before the registry's.
  CondVar changed_;
  bool is_serving_ ABSL_GUARDED_BY(mu_) = false;
  bool must_recover_ ABSL_GUARDED_BY(mu_) = true;
  uint64_t lost_in_ ABSL_GUARDED_BY(mu_) = 0;  // The generation that Recover is for.
  bool must_find_last_ ABSL_GUARDED_BY(mu_) = false;
  bool must_seal_ ABSL_GUARDED_BY(mu_) = false;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  bool has_stopped_ ABSL_GUARDED_BY(mu_) = false;
  std::set<int> leaving_ ABSL_GUARDED_BY(mu_);  // Shards that were told to exit, until they return.
  std::set<uint64_t> broken_ ABSL_GUARDED_BY(mu_);  // Models to delete.
  std::vector<Stopped> stops_ ABSL_GUARDED_BY(mu_);
  SaveSchedule schedule_ ABSL_GUARDED_BY(mu_);
  std::optional<checkpoint::Listed> last_ ABSL_GUARDED_BY(mu_);
  absl::Status last_failure_ ABSL_GUARDED_BY(mu_);
  int64_t failures_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpointer>> Checkpointer::Open(Daemon& daemon, Disk disk,
                                                                 std::function<void()> give_up) {
  auto checkpointer =
      std::make_unique<CheckpointThread>(daemon, std::move(disk), std::move(give_up));
  GP_RETURN_IF_ERROR(checkpointer->Begin());
  return checkpointer;
}

}  // namespace gradpool::server
