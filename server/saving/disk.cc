#include "server/saving/disk.h"

#include <utility>

#include "absl/time/clock.h"
#include "base/memory/out_of_memory.h"
#include "base/random.h"
#include "base/text/text.h"
#include "server/failover/member.h"
#include "server/saving/filer.h"

namespace gradpool::server {
namespace {

constexpr absl::Duration kLongestEmptying = absl::Seconds(10);

absl::StatusOr<Hosted> RestoreAccumulator(SavedAccumulator saved, const Runtime& runtime) {
  if (saved.sparse) return HostedSparse::Restore(std::move(saved), RandomId(), runtime);
  return HostedDense::Restore(std::move(saved), RandomId(), runtime);
}

}  // namespace

absl::StatusOr<Disk> Disk::Open(Daemon& daemon) {
  Disk disk(daemon);
  if (daemon.options.data_dir.empty()) return disk;
  GP_ASSIGN_OR_RETURN(checkpoint::Folder folder,
                      checkpoint::Folder::Open(daemon.options.data_dir, daemon.shard));
  disk.folder_ = std::make_shared<checkpoint::Folder>(std::move(folder));
  NoteNewestCheckpoint(*disk.folder_, daemon);
  GP_RETURN_IF_ERROR(NoteFolderId(*disk.folder_, daemon));
  return disk;
}

absl::StatusOr<Disk::Result> Disk::Do(const v1::Chore& chore, Freezer* freezer,
                                      const KeepWaiting& keep_waiting) {
  return UnlessOutOfMemory([&]() -> absl::StatusOr<Result> {
    if (chore.has_restore()) return Restore(chore.restore());
    if (!folder_) return FailedPrecondition("this shard has no --data-dir");
    if (chore.has_take_back()) return Read(chore.take_back());
    Result result;
    if (chore.has_write()) {
      GP_ASSIGN_OR_RETURN(result.receipt, freezer->Write(*folder_, chore.write(), keep_waiting));
    } else if (chore.has_commit()) {
      const v1::Commit& commit = chore.commit();
      GP_RETURN_IF_ERROR(folder_->AdoptManifest(commit.checkpoint(), commit.manifest()));
      GP_RETURN_IF_ERROR(
          folder_->Prune({commit.keep().begin(), commit.keep().end()}, commit.checkpoint()));
      NoteNewestCheckpoint(*folder_, daemon_);
      if (daemon_.filer != nullptr) daemon_.filer->CopyNewest();
    } else if (chore.has_set_aside()) {
      GP_RETURN_IF_ERROR(folder_->SetAside(chore.set_aside()));
      NoteNewestCheckpoint(*folder_, daemon_);
    } else if (chore.has_discard()) {
      folder_->Discard(chore.discard());
    }
    return result;
  });
}

absl::StatusOr<Disk::Result> Disk::Restore(const v1::Restore& restore) {
  if (daemon_.member == nullptr) return RestoreOwnShare(restore);
  daemon_.member->Install(/*lineage=*/0, {});
  GP_ASSIGN_OR_RETURN(Result result, RestoreOwnShare(restore));
  daemon_.member->Install(restore.lineage(), std::move(result.objects));
  return Result();
}

absl::StatusOr<Disk::Result> Disk::RestoreOwnShare(const v1::Restore& restore) {
  if (restore.saves() != (folder_ != nullptr))
    return FailedPrecondition("either every shard needs a --data-dir, or none");
  if (!folder_) return Result();
  if (restore.manifest().empty()) {
    GP_ASSIGN_OR_RETURN(const std::vector<checkpoint::Listed> own, folder_->List());
    if (own.empty()) return Result();
    return FailedPrecondition(
        "it has checkpoint %d, but shard 0 has none. Give shard 0 its data folder back, or empty "
        "%s",
        own.front().number, Quote(daemon_.options.data_dir));
  }
  // What was dropped may still be in use for a moment, and there may not be room for both.
  const absl::Time deadline = MonotonicNow() + kLongestEmptying;
  while (daemon_.runtime.budget.usage().stored > 0 && MonotonicNow() < deadline)
    absl::SleepFor(absl::Milliseconds(20));
  GP_ASSIGN_OR_RETURN(Result result, Read(restore));
  // A follower may have died before it heard of the commit. Only `inspect` needs the copy.
  folder_->AdoptManifest(restore.checkpoint(), restore.manifest()).IgnoreError();
  return result;
}

absl::StatusOr<Disk::Result> Disk::Read(const v1::Restore& restore) {
  GP_ASSIGN_OR_RETURN(checkpoint::Contents contents,
                      folder_->Read(restore.checkpoint(), restore.manifest(), restore.only()));
  Result result;
  for (auto& [name, saved] : contents.models) {
    const auto identity = restore.models().find(name);
    if (identity == restore.models().end())
      return absl::DataLossError("the manifest does not list model " + Quote(name));
    if (!restore.only().empty()) {
      // The workers of an old checkpoint may be long gone, and its first step would wait for them.
      const auto replaced = daemon_.registry.FindModel(name);
      saved.job.lease_holders.clear();
      if (replaced.ok()) saved.job.lease_holders = (*replaced)->Inspect(&Job::LeaseHolders);
    }
    const auto model = HostedModel::Restore(std::move(saved), identity->second, daemon_.runtime,
                                            daemon_.TiesOf(name, identity->second));
    if (!model.ok()) return WithContext(model.status(), "model " + Quote(name));
    result.objects.emplace(name, *model);
  }
  for (auto& [name, saved] : contents.accumulators) {
    const absl::StatusOr<Hosted> accumulator =
        RestoreAccumulator(std::move(saved), daemon_.runtime);
    if (!accumulator.ok())
      return WithContext(AsDamage(accumulator.status()), "accumulator " + Quote(name));
    result.objects.emplace(name, *accumulator);
  }
  return result;
}

}  // namespace gradpool::server
