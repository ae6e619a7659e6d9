// The checkpointer's thread, and how it saves.
#include <algorithm>
#include <utility>

#include "base/text/log.h"
#include "base/text/text.h"
#include "server/cluster/leader.h"
#include "server/failover/member.h"
#include "server/saving/checkpoint_thread.h"

namespace gradpool::server {
namespace {

// A checkpoint is given up when a shard has been silent for this long.
constexpr absl::Duration kSilenceThatEndsACheckpoint = absl::Seconds(10);

absl::Status SavesNothing() {
  return FailedPrecondition("the server saves nothing; start it with --data-dir");
}

}  // namespace

absl::Status CheckpointThread::Begin() {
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

void CheckpointThread::Start() {
  thread_ = std::thread([this] { Run(); });
}

void CheckpointThread::OnNote(int shard, const v1::Note& note) {
  if (note.has_done()) return chores_.Receive(shard, note.done());
  if (note.has_broken()) return OnBroken(note.model());
  if (!note.has_leaving()) return daemon_.leader->Receive(shard, note);
  Change([&] {
    mu_.AssertHeld();
    leaving_.insert(shard);
    must_seal_ = true;
  });
}

absl::StatusOr<std::function<bool()>> CheckpointThread::Request(Errand errand) {
  if (!saves_) return SavesNothing();
  MutexLock lock(mu_);
  // Under the lock, so that no request slips in behind those that a closing refuses.
  GP_RETURN_IF_ERROR(daemon_.registry.status());
  changed_.NotifyAll();
  return errands_.Add(std::move(errand));
}

void CheckpointThread::Soon() {
  Change([this] {
    mu_.AssertHeld();
    if (saves_) schedule_.WantInterim();
    daemon_.touched = true;
  });
}

absl::StatusOr<std::vector<CheckpointInfo>> CheckpointThread::List() const {
  if (!saves_) return SavesNothing();
  GP_ASSIGN_OR_RETURN(const auto all, checkpoint::ListCheckpoints(path_));
  return checkpoint::InfoOf(all);
}

Checkpointer::Report CheckpointThread::report() const {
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

std::string CheckpointThread::Explain() const {
  const std::string missing = chores_.Missing();
  return "the checkpoint is not yet durable" + (missing.empty() ? "" : " on " + missing);
}

void CheckpointThread::Run() {
  while (const Duty duty = NextDuty()) {
    (this->*duty)();
    if (!fatal_.ok()) return give_up_();
  }
}

CheckpointThread::Duty CheckpointThread::NextDuty() {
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

bool CheckpointThread::HasChanged() const {
  std::map<std::string, int64_t> saved;
  {
    MutexLock lock(mu_);
    if (last_) saved = last_->steps;
  }
  // A deadline may end a step, and rows may expire, with no call to show for it.
  const auto expires = [](const Job& job) {
    return std::ranges::any_of(
        job.tables, [](const auto& table) { return table.second.expire_after.has_value(); });
  };
  return daemon_.touched || std::ranges::any_of(daemon_.registry.All(), [&](const auto& entry) {
           const auto model = AsModel(entry.second);
           return model.ok() && ((*model)->Inspect(&Job::published) != saved[entry.first] ||
                                 (*model)->Inspect(expires));
         });
}

void CheckpointThread::SaveOrRunErrand() {
  const auto run = [this](const Errand& errand) {
    return errand.take_back ? TakeBack(*errand.take_back, errand.call) : Save(errand.tag);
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

absl::StatusOr<CheckpointInfo> CheckpointThread::TakeBack(const checkpoint::Wish& wish,
                                                          const CallId& call) {
  const auto save_what_it_replaces = [&] {
    const bool exists = daemon_.registry.Find(wish.name).ok();
    return exists ? Save("", /*is_interim=*/true).status() : absl::OkStatus();
  };
  GP_ASSIGN_OR_RETURN(const checkpoint::Listed source,
                      folders_.TakeBack(wish, call, WhileShardsAnswer(), save_what_it_replaces));
  daemon_.touched = true;
  Log(LogLevel::kWarning,
      absl::StrFormat("%s was taken back to step %d, from checkpoint %d", Quote(wish.name),
                      source.steps.at(wish.name), source.number));
  const absl::Status saved = Save("", /*is_interim=*/true).status();
  GP_RETURN_IF_ERROR(WithContext(saved, "it has been taken back, but a restart would undo that"));
  return InfoOf(source);
}

KeepWaiting CheckpointThread::WhileShardsAnswer() const {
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

absl::StatusOr<CheckpointInfo> CheckpointThread::Save(const std::string& tag, bool is_interim) {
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
  saved.ok() ? Log(LogLevel::kInfo,
                   absl::StrFormat("wrote checkpoint %d in %s", saved->number, FormatSeconds(took)))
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

absl::StatusOr<std::unique_ptr<Checkpointer>> Checkpointer::Open(Daemon& daemon, Disk disk,
                                                                 std::function<void()> give_up) {
  auto checkpointer =
      std::make_unique<CheckpointThread>(daemon, std::move(disk), std::move(give_up));
  GP_RETURN_IF_ERROR(checkpointer->Begin());
  return checkpointer;
}

}  // namespace gradpool::server
