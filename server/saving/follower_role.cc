// A follower's disk, on which it does as shard 0 says.
#include <deque>
#include <thread>
#include <utility>

#include "base/memory/out_of_memory.h"
#include "base/retry.h"
#include "base/text/log.h"
#include "base/text/text.h"
#include "server/cluster/follower.h"
#include "server/network/links.h"
#include "server/saving/freezer.h"
#include "server/saving/role.h"

namespace gradpool::server {
namespace {

// Unless it is patient, a shard that is to exit stops waiting for shard 0 once that has been silent
// for this long.
constexpr absl::Duration kSilenceThatEndsLeaving = absl::Seconds(4);

class FollowerRole final : public Role {
 public:
  FollowerRole(Host& host, std::optional<checkpoint::Folder> folder)
      : host_(host), folder_(std::move(folder)) {
    host_.follower = std::make_shared<cluster::Follower>(
        host.shard, host.runtime,
        [links = host.links](const v1::Note& note) { links->Send(0, note); },
        [this](const std::string& name, Engine& engine) { engine.Freeze(freezer_->Expect(name)); });
  }

  void Start() override {
    thread_ = std::thread([this] { Run(); });
  }

  absl::Status Stop(const Departure& departure) override {
    // If it is for good, shard 0 has told the clients so.
    const absl::Status reason = Retryable(ShuttingDown());
    host_.registry.Close(reason);
    host_.follower->Close(reason);
    const absl::Status sealed = AwaitSeal(departure);
    thread_.join();
    folder_.reset();  // For a successor.
    host_.follower->BeginEpoch(0, reason);
    return sealed;
  }

  void OnNote(int /*shard*/, const v1::Note& note) override {
    if (!note.has_chore()) return host_.follower->Receive(note);
    const v1::Chore& chore = note.chore();
    if (chore.has_stop()) return host_.request_stop([](const absl::Status&) {});
    if (chore.has_restore()) {
      host_.follower->BeginEpoch(note.epoch(),
                                 Retryable(absl::UnavailableError("the cluster is recovering")));
    }
    Job job = {note.epoch(), chore};
    if (chore.has_write() || chore.has_restore())
      job.freezer = std::exchange(freezer_, std::make_unique<Freezer>());
    if (chore.has_restore()) job.freezer = nullptr;

    MutexLock lock(mu_);
    if (chore.has_restore()) {
      epoch_ = note.epoch();
      sealed_.reset();
    }
    // A seal does not wait its turn: the job before it may be waiting for a shard that is down.
    if (chore.has_sealed()) {
      sealed_ = cluster::Decode(chore.sealed());
    } else if (!stopping_) {
      jobs_.push_back(std::move(job));
    }
    changed_.NotifyAll();
  }

  void OnRestart(int /*shard*/) override {
    MutexLock lock(mu_);
    // What was not saved is lost already.
    if (!sealed_) sealed_ = absl::OkStatus();
    if (!IsFinal(*sealed_)) sealed_ = absl::DataLossError(sealed_->message());
    changed_.NotifyAll();
  }

  void OnBroken(uint64_t model) override { host_.follower->ReportBroken(model); }

 private:
  struct Job {
    uint64_t epoch;
    v1::Chore chore;
    std::unique_ptr<Freezer> freezer;
  };

  absl::Status AwaitSeal(const Departure& departure) {
    v1::Note leaving;
    leaving.set_leaving(true);
    const absl::Time began = MonotonicNow();
    MutexLock lock(mu_);
    // It may be that of a stop which was called off.
    if (sealed_ && !IsFinal(*sealed_) && !departure.for_good) sealed_.reset();
    if (!sealed_) host_.links->Send(0, leaving);
    if (!sealed_ && (!folder_ || epoch_ == 0)) sealed_ = absl::OkStatus();
    while (!sealed_ || (!IsFinal(*sealed_) && departure.is_patient())) {
      const std::string trouble = host_.links->Trouble(kSilenceThatEndsLeaving, began);
      if (!trouble.empty() && !departure.is_patient()) {
        sealed_ = absl::UnavailableError("there is no last checkpoint: " + trouble);
      } else {
        changed_.WaitFor(mu_, absl::Milliseconds(100));
      }
    }
    stopping_ = true;
    changed_.NotifyAll();
    return *sealed_;
  }

  void Run() {
    while (std::optional<Job> job = NextJob()) {
      const absl::StatusOr<std::string> receipt = UnlessOutOfMemory([&] { return Do(*job); });
      if (!receipt.ok() && !absl::IsCancelled(receipt.status()))
        Log(LogLevel::kError, std::string(receipt.status().message()));
      if (job->chore.id() == 0 || !CheckWanted(job->epoch).ok()) continue;
      v1::Note note;
      note.mutable_done()->set_id(job->chore.id());
      note.mutable_done()->set_receipt(receipt.value_or(""));
      if (folder_) note.mutable_done()->set_next_checkpoint(folder_->NextNumber().value_or(0));
      if (receipt.ok() && job->chore.has_write()) note.mutable_done()->set_room(folder_->Room());
      cluster::Encode(receipt.status(), *note.mutable_done()->mutable_outcome());
      host_.links->Send(0, note);
    }
  }

  std::optional<Job> NextJob() {
    MutexLock lock(mu_);
    while (jobs_.empty() && !stopping_) changed_.Wait(mu_);
    if (jobs_.empty()) return std::nullopt;
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    return job;
  }

  absl::Status CheckWanted(uint64_t epoch) {
    MutexLock lock(mu_);
    return epoch == epoch_ && !stopping_ ? absl::OkStatus()
                                         : absl::CancelledError("it is no longer wanted");
  }

  absl::StatusOr<std::string> Do(Job& job) {
    const v1::Chore& chore = job.chore;
    if (chore.has_restore() || chore.has_write()) GP_RETURN_IF_ERROR(CheckWanted(job.epoch));
    if (chore.has_restore()) {
      GP_RETURN_IF_ERROR(Restore(job.epoch, chore.restore()));
    } else if (!folder_) {
      return FailedPrecondition("this shard has no --data-dir");
    } else if (chore.has_take_back()) {
      GP_ASSIGN_OR_RETURN(auto models, Read(chore.take_back()));
      for (auto& [name, share] : models) host_.follower->Offer(job.epoch, name, std::move(share));
    } else if (chore.has_write()) {
      return job.freezer->Write(*folder_, chore.write(), [&] { return CheckWanted(job.epoch); });
    } else if (chore.has_commit()) {
      const v1::Commit& commit = chore.commit();
      GP_RETURN_IF_ERROR(folder_->AdoptManifest(commit.checkpoint(), commit.manifest()));
      GP_RETURN_IF_ERROR(
          folder_->Prune({commit.keep().begin(), commit.keep().end()}, commit.checkpoint()));
    } else if (chore.has_set_aside()) {
      GP_RETURN_IF_ERROR(folder_->SetAside(chore.set_aside()));
    } else if (chore.has_discard()) {
      folder_->Discard(chore.discard());
    }
    return "";
  }

  absl::StatusOr<std::map<std::string, cluster::Share>> Read(const v1::Restore& restore) {
    GP_ASSIGN_OR_RETURN(checkpoint::Contents contents,
                        folder_->Read(restore.checkpoint(), restore.manifest(), restore.only()));
    std::map<std::string, cluster::Share> models;
    for (auto& [name, saved] : contents.models) {
      const auto identity = restore.models().find(name);
      if (identity == restore.models().end())
        return absl::DataLossError("the manifest does not list model " + Quote(name));
      const auto engine = Engine::Restore(saved, host_.follower->ShardingOf(identity->second),
                                          identity->second, host_.runtime);
      if (!engine.ok()) return WithContext(engine.status(), "model " + Quote(name));
      models[name] = {identity->second, *engine};
    }
    return models;
  }

  absl::Status Restore(uint64_t epoch, const v1::Restore& restore) {
    if (restore.saves() != folder_.has_value())
      return FailedPrecondition("either every shard needs a --data-dir, or none");
    std::map<std::string, cluster::Share> models;
    if (!restore.manifest().empty()) {
      AwaitEmptyMemory(host_.runtime.budget);
      GP_ASSIGN_OR_RETURN(models, Read(restore));
      // It may have died before it heard of the commit. Only `inspect` needs the copy.
      folder_->AdoptManifest(restore.checkpoint(), restore.manifest()).IgnoreError();
    } else if (folder_) {
      GP_ASSIGN_OR_RETURN(const std::vector<checkpoint::Listed> own, folder_->List());
      if (!own.empty()) {
        return FailedPrecondition(
            "it has checkpoint %d, but shard 0 has none. Give shard 0 its data folder back, or "
            "empty %s",
            own.front().number, Quote(host_.options.data_dir));
      }
    }
    host_.follower->Open(epoch, std::move(models));
    return absl::OkStatus();
  }

  Host& host_;
  std::optional<checkpoint::Folder> folder_;  // The thread's.
  // The models frozen since the last checkpoint. It belongs to whoever receives the notes.
  std::unique_ptr<Freezer> freezer_ = std::make_unique<Freezer>();
  std::thread thread_;

  Mutex mu_;
  CondVar changed_;
  uint64_t epoch_ ABSL_GUARDED_BY(mu_) = 0;
  std::deque<Job> jobs_ ABSL_GUARDED_BY(mu_);
  std::optional<absl::Status> sealed_ ABSL_GUARDED_BY(mu_);  // Once training has stopped.
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Role>> NewFollowerRole(Host& host) {
  GP_ASSIGN_OR_RETURN(auto folder, OpenDataDir(host.options.data_dir, host.shard));
  return std::make_unique<FollowerRole>(host, std::move(folder));
}

}  // namespace gradpool::server
