// The one kind of Checkpointer, for the two files that define it.
#pragma once

#include <set>
#include <thread>
#include <utility>

#include "base/retry.h"
#include "server/cluster/peers.h"
#include "server/saving/checkpointer.h"
#include "server/saving/errands.h"
#include "server/saving/folders.h"
#include "server/saving/save_schedule.h"

namespace gradpool::server {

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

  absl::Status Begin();
  void Start() override;
  absl::Status Stop(const Departure& departure) override;
  void OnNote(int shard, const v1::Note& note) override;
  void OnRestart(int shard) override;
  void OnBroken(uint64_t model) override;
  void OnPromoted(bool has_state) override;
  void OnLoss(const Loss& loss) override;
  absl::StatusOr<std::function<bool()>> Request(Errand errand) override;
  void Soon() override;
  void StopIfSaved(Stopped done) override;
  absl::StatusOr<std::vector<CheckpointInfo>> List() const override;
  Report report() const override;
  std::string Explain() const override;

 private:
  static constexpr absl::Duration kLookAgainAfter = absl::Milliseconds(100);

  static absl::Status NotNow(const std::string& why) {
    return Retryable(absl::UnavailableError(why));
  }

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

  void Run();

  // Null once the server is stopping.
  Duty NextDuty();

  // ---- Recovering: checkpointer_restarts.cc ----

  // For a daemon that has taken over, and whose folder its primary has filled.
  void FindLast();
  void RecoverOrTryAgain();

  // Fails if the server cannot go on. One that was only interrupted is due again.
  absl::Status Recover();
  void DeleteBroken();

  // ---- Stopping: checkpointer_restarts.cc ----

  // Returns whether it was serving a state that all shards still have. The registry is closed.
  bool StopServing(const absl::Status& reason);

  // Ends the training, tries to save its last step unless that is done, and tells the other shards
  // how that went. Returns whether it was serving.
  bool Seal(const absl::Status& reason);

  // DataLoss only if what was not saved is gone, and never for a disk's own errors.
  absl::Status SaveForTheLastTime();
  bool ShouldSealAgain() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void SealForAFollower();
  void TryToStop();
  std::vector<Stopped> TakeStops();
  void AllowStops();
  void RefuseStops();

  // ---- Saving ----

  bool HasChanged() const;
  void SaveOrRunErrand();
  absl::StatusOr<CheckpointInfo> TakeBack(const checkpoint::Wish& wish, const CallId& call);
  KeepWaiting WhileShardsAnswer() const;
  absl::StatusOr<CheckpointInfo> Save(const std::string& tag, bool is_interim = false);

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
  Loss loss_ ABSL_GUARDED_BY(mu_);  // That Recover is due for, if there is a member.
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

}  // namespace gradpool::server
