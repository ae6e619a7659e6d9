// When a lone server, or shard 0 for its cluster, saves and restores.
#include <algorithm>
#include <list>
#include <set>
#include <thread>
#include <utility>

#include "base/log.h"
#include "base/retry.h"
#include "base/text.h"
#include "server/archive.h"
#include "server/checkpointer.h"
#include "server/cluster/leader.h"
#include "server/links.h"
#include "server/role.h"

namespace gradpool::server {
namespace {

// A checkpoint is given up when a shard has been silent for this long.
constexpr absl::Duration kLongestSilence = absl::Seconds(10);
constexpr absl::Duration kLookAgainAfter = absl::Milliseconds(100);
// However many things are being created, the checkpoints for them take at most a fifth of the time.
constexpr int kRestFactor = 4;

absl::Status NotNow(const std::string& why) { return Retryable(absl::UnavailableError(why)); }

class LeaderRole final : public Role, public Checkpointer {
 public:
  LeaderRole(Host& host, std::optional<checkpoint::Folder> folder, std::function<void()> give_up)
      : host_(host),
        saves_(folder.has_value()),
        give_up_(std::move(give_up)),
        chores_(host),
        archive_(host, chores_, std::move(folder)),
        answers_(MonotonicNow()) {}

  absl::Status Open() {
    host_.checkpointer = this;
    if (host_.links == nullptr) return Recover();
    host_.leader = cluster::Leader::Create(
        host_.shard.count, host_.runtime.clock, host_.options.stall_timeout,
        [links = host_.links](int shard, const v1::Note& note) { links->Send(shard, note); });
    host_.registry.Clear(NotNow("the cluster is starting"));
    return absl::OkStatus();
  }

  void Start() override {
    if (saves_ || host_.links != nullptr) thread_ = std::thread([this] { Run(); });
  }

  absl::Status Stop(bool for_good) override {
    Change([this] {
      mu_.AssertHeld();
      stopping_ = true;
    });
    if (thread_.joinable()) thread_.join();
    const absl::Status reason = for_good || !saves_ ? ShuttingDown() : Retryable(ShuttingDown());
    const absl::Status sealed = Seal(reason);
    if (for_good) {
      v1::Chore stop;
      stop.set_stop(true);
      chores_.Tell(std::move(stop));
    }
    host_.registry.Clear(reason);
    return fatal_.ok() ? sealed : fatal_;
  }

  void OnNote(int shard, const v1::Note& note) override {
    if (note.has_done()) return chores_.Receive(shard, note.done());
    if (!note.has_leaving()) return host_.leader->Receive(shard, note);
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
      Log(was_expected ? LogLevel::kInfo : LogLevel::kWarning,
          host_.links->NameOf(shard) + " has restarted, so all shards " +
              (saves_ ? "return to the newest checkpoint"
                      : "start empty, as there is no --data-dir"));
      must_recover_ = true;
    });
  }

  absl::StatusOr<std::function<bool()>> Request(const CallId& call, std::string tag,
                                                Done done) override {
    if (!saves_) return FailedPrecondition("the server saves nothing; start it with --data-dir");
    MutexLock lock(mu_);
    // Under the lock, so that no request slips in behind those that a closing refuses.
    GP_RETURN_IF_ERROR(host_.registry.status());
    const auto request = std::make_shared<Wanted>(call, std::move(tag), std::move(done));
    requests_.push_back(request);
    changed_.NotifyAll();
    return [this, weak = std::weak_ptr(request)] {
      const auto wanted = weak.lock();
      MutexLock cancelling(mu_);
      requests_.remove(wanted);
      return wanted != nullptr;
    };
  }

  void Soon() override {
    Change([this] {
      mu_.AssertHeld();
      if (saves_) due_ = std::min(due_, rested_);
      host_.touched = true;
    });
  }

  Report report() const override {
    Report report;
    if (const absl::Status closed = host_.registry.status(); !closed.ok())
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
  struct Wanted {
    CallId call;
    std::string tag;
    Done done;
  };
  enum class Job { kStop, kSeal, kRecover, kSave };

  static CheckpointInfo InfoOf(const checkpoint::Listed& listed) {
    return {listed.number, listed.tag, std::max(absl::Now() - listed.written, absl::ZeroDuration()),
            listed.steps};
  }

  std::string Trouble() const { return host_.links != nullptr ? host_.links->Trouble() : ""; }

  absl::Status AwaitingReturn() const {
    std::string who;
    MutexLock lock(mu_);
    for (const int shard : leaving_)
      who += (who.empty() ? " of " : " and ") + host_.links->NameOf(shard);
    return NotNow("a shard is shutting down, and the cluster waits for the return" + who);
  }

  void Change(absl::FunctionRef<void()> change) {
    MutexLock lock(mu_);
    change();
    changed_.NotifyAll();
  }

  void Run() {
    for (Job job = NextJob(); job != Job::kStop; job = NextJob()) {
      if (job == Job::kSave) SaveAndAnswer();
      if (job == Job::kSeal) Seal(AwaitingReturn()).IgnoreError();
      if (job == Job::kRecover) fatal_ = Recover();
      if (!fatal_.ok()) return give_up_();
    }
  }

  Job NextJob() {
    MutexLock lock(mu_);
    while (true) {
      if (stopping_) return Job::kStop;
      if (std::exchange(must_seal_, false)) return Job::kSeal;
      if (must_recover_ && leaving_.empty()) return Job::kRecover;
      const absl::Duration left = !is_serving_        ? absl::InfiniteDuration()
                                  : requests_.empty() ? due_ - MonotonicNow()
                                                      : absl::ZeroDuration();
      if (left <= absl::ZeroDuration() && Trouble().empty()) return Job::kSave;
      changed_.WaitFor(mu_, left > absl::ZeroDuration() ? left : kLookAgainAfter);
    }
  }

  // Fails if the server cannot go on. One that was only interrupted is due again.
  absl::Status Recover() {
    const absl::Status reason = NotNow("the cluster is starting or recovering");
    host_.registry.Clear(reason);
    StopServing(reason);
    Change([this] {
      mu_.AssertHeld();
      must_recover_ = false;
    });
    const KeepWaiting keep_waiting = [this] {
      MutexLock lock(mu_);
      must_recover_ |= stopping_ || !leaving_.empty();
      return must_recover_ ? absl::CancelledError("it was interrupted") : absl::OkStatus();
    };
    const absl::StatusOr<Archive::Restored> restored = archive_.Restore(keep_waiting);
    if (!keep_waiting().ok()) return absl::OkStatus();
    GP_RETURN_IF_ERROR(restored.status());

    if (restored->from)
      Log(LogLevel::kInfo, absl::StrFormat("restored checkpoint %d", restored->from->number));
    host_.touched = false;
    host_.registry.Reopen(restored->objects);
    MutexLock lock(mu_);
    last_ = restored->from;
    is_serving_ = true;
    rested_ = MonotonicNow();
    if (saves_) due_ = std::min(due_, rested_ + host_.options.checkpoint_every);
    return absl::OkStatus();
  }

  // Returns whether it was serving a state that all shards still have. The registry is closed.
  bool StopServing(const absl::Status& reason) {
    decltype(requests_) refused;
    bool was_whole = false;
    {
      MutexLock lock(mu_);
      refused.swap(requests_);
      was_whole = std::exchange(is_serving_, false) && !must_recover_;
    }
    for (const auto& request : refused) request->done(reason);
    return was_whole;
  }

  // Ends the training, saves its last step, and tells the other shards that they may go.
  absl::Status Seal(const absl::Status& reason) {
    host_.registry.Close(reason);
    if (StopServing(reason)) sealed_ = saves_ ? Save("").status() : absl::OkStatus();
    v1::Chore chore;
    cluster::Encode(sealed_, *chore.mutable_sealed());
    chores_.Tell(std::move(chore));
    return sealed_;
  }

  bool HasChanged() const {
    std::map<std::string, int64_t> saved;
    {
      MutexLock lock(mu_);
      if (last_) saved = last_->steps;
    }
    // A deadline may end a step with no call to show for it.
    return host_.touched || std::ranges::any_of(host_.registry.All(), [&](const auto& entry) {
             const auto model = AsModel(entry.second);
             return model.ok() && (*model)->Info().step != saved[entry.first];
           });
  }

  // Serves the first request, with all others that have its tag, or else the timer.
  void SaveAndAnswer() {
    decltype(requests_) batch;
    std::optional<CheckpointInfo> earlier;
    {
      MutexLock lock(mu_);
      if (requests_.empty()) due_ = MonotonicNow() + host_.options.checkpoint_every;
      if (!requests_.empty()) batch.splice(batch.end(), requests_, requests_.begin());
      if (!batch.empty()) earlier = EarlierAnswerTo(*batch.front());
      for (auto next = requests_.begin(); !batch.empty() && !earlier && next != requests_.end();) {
        const auto request = next++;
        if ((*request)->tag == batch.front()->tag && !EarlierAnswerTo(**request))
          batch.splice(batch.end(), requests_, request);
      }
    }
    if (earlier) return batch.front()->done(*earlier);
    if (batch.empty() && !HasChanged()) return;
    const absl::StatusOr<CheckpointInfo> saved = Save(batch.empty() ? "" : batch.front()->tag);
    for (const auto& request : batch) {
      if (saved.ok()) answers_.Remember(request->call, *saved, MonotonicNow());
      request->done(saved);
    }
  }

  std::optional<CheckpointInfo> EarlierAnswerTo(const Wanted& request) {
    const CheckpointInfo* earlier = answers_.Find(request.call, MonotonicNow()).value_or(nullptr);
    return earlier != nullptr ? std::optional(*earlier) : std::nullopt;
  }

  absl::StatusOr<CheckpointInfo> Save(const std::string& tag) {
    const absl::Time began = MonotonicNow();
    Change([&] {
      mu_.AssertHeld();
      due_ = began + host_.options.checkpoint_every;
      host_.touched = false;
    });
    const absl::StatusOr<checkpoint::Listed> saved = archive_.Save(tag, [this, began] {
      const std::string trouble =
          host_.links != nullptr ? host_.links->Trouble(kLongestSilence, began) : "";
      MutexLock lock(mu_);
      if (must_recover_) return NotNow("a shard has restarted");
      return trouble.empty() ? absl::OkStatus() : NotNow(trouble);
    });
    const absl::Duration took = MonotonicNow() - began;
    saved.ok() ? Log(LogLevel::kInfo, absl::StrFormat("wrote checkpoint %d in %s", saved->number,
                                                      FormatSeconds(took)))
               : Log(LogLevel::kError, std::string(saved.status().message()));

    MutexLock lock(mu_);
    rested_ = began + took * (1 + kRestFactor);
    last_failure_ = saved.status();
    if (saved.ok()) return InfoOf(*(last_ = *saved));
    ++failures_;
    host_.touched = true;
    return saved.status();
  }

  Host& host_;
  const bool saves_;
  const std::function<void()> give_up_;
  Chores chores_;
  std::thread thread_;

  // These belong to the thread, and once it has ended to Stop.
  Archive archive_;
  ReplyCache<CheckpointInfo> answers_;
  absl::Status sealed_;  // How the last checkpoint before a shutdown went.
  absl::Status fatal_;

  mutable Mutex mu_;  // Before the registry's.
  CondVar changed_;
  bool is_serving_ ABSL_GUARDED_BY(mu_) = false;
  bool must_recover_ ABSL_GUARDED_BY(mu_) = true;
  bool must_seal_ ABSL_GUARDED_BY(mu_) = false;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::set<int> leaving_ ABSL_GUARDED_BY(mu_);  // Shards that were told to exit, until they return.
  std::list<std::shared_ptr<Wanted>> requests_ ABSL_GUARDED_BY(mu_);
  absl::Time due_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
  absl::Time rested_ ABSL_GUARDED_BY(mu_) = MonotonicNow();
  std::optional<checkpoint::Listed> last_ ABSL_GUARDED_BY(mu_);
  absl::Status last_failure_ ABSL_GUARDED_BY(mu_);
  int64_t failures_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Role>> NewLeaderRole(Host& host, std::function<void()> give_up) {
  GP_ASSIGN_OR_RETURN(auto folder, OpenDataDir(host.options.data_dir, host.shard));
  auto role = std::make_unique<LeaderRole>(host, std::move(folder), std::move(give_up));
  GP_RETURN_IF_ERROR(role->Open());
  return role;
}

}  // namespace gradpool::server
