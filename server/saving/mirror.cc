#include "server/saving/mirror.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "base/text/log.h"
#include "base/text/text.h"
#include "checkpoint/file.h"
#include "checkpoint/layout.h"
#include "server/failover/member.h"
#include "server/saving/waiting.h"

namespace gradpool::server {
namespace {

using failover::letter::Filed;
using failover::letter::Filing;

// Entries wait behind each piece.
constexpr uint64_t kPieceBytes = 1 << 20;

Filed AskStandby(const Daemon& daemon, Filing filing) {
  std::future<Filed> filed;
  daemon.member->File(std::move(filing), SetterOf(filed));
  return filed.get();
}

absl::Status CopyCheckpoint(const std::string& part, const checkpoint::Listed& listed,
                            const Daemon& daemon) {
  using enum Filing::Kind;
  GP_RETURN_IF_ERROR(AskStandby(daemon, {kClear, listed.number}).outcome);
  GP_ASSIGN_OR_RETURN(const std::vector<std::string> names, checkpoint::ListFolder(part));
  for (const std::string& name : names) {
    GP_ASSIGN_OR_RETURN(const checkpoint::File file,
                        checkpoint::File::Open(absl::StrCat(part, "/", name)));
    for (uint64_t offset = 0; offset < file.size(); offset += kPieceBytes) {
      Filing piece = {kWrite, listed.number, name, offset, file.size()};
      GP_ASSIGN_OR_RETURN(piece.bytes,
                          file.ReadText(offset, std::min(kPieceBytes, file.size() - offset)));
      GP_RETURN_IF_ERROR(AskStandby(daemon, std::move(piece)).outcome);
    }
  }
  return AskStandby(daemon,
                    {.kind = kFinish, .checkpoint = listed.number, .bytes = *listed.manifest})
      .outcome;
}

absl::Status CopyWhatItLacks(const std::string& folder, const Daemon& daemon) {
  GP_ASSIGN_OR_RETURN(const std::vector<checkpoint::Listed> all,
                      checkpoint::ListCheckpoints(folder));
  if (all.empty()) return absl::OkStatus();
  Filed theirs = AskStandby(daemon, {Filing::Kind::kList});
  GP_RETURN_IF_ERROR(theirs.outcome);
  Filing prune = {Filing::Kind::kPrune, all.front().number};
  // It wrote those as a primary, and the job has gone on from an earlier one.
  for (const auto& [number, manifest] : theirs.manifests) {
    if (number > prune.checkpoint)
      GP_RETURN_IF_ERROR(AskStandby(daemon, {Filing::Kind::kClear, number}).outcome);
  }
  bool has_copied_history = false;
  for (const checkpoint::Listed& one : all) {
    prune.keep.insert(one.number);
    const std::string part =
        checkpoint::PartPath(checkpoint::CheckpointPath(folder, one.number), daemon.shard);
    if (!one.manifest.ok() || theirs.manifests[one.number] == *one.manifest ||
        !checkpoint::Exists(part).value_or(false))
      continue;
    const bool is_history = one.number != prune.checkpoint && one.tag.empty();
    if (is_history && std::exchange(has_copied_history, true)) continue;
    GP_RETURN_IF_ERROR(CopyCheckpoint(part, one, daemon));
  }
  return AskStandby(daemon, std::move(prune)).outcome;
}

}  // namespace

void NoteNewestCheckpoint(const checkpoint::Folder& folder, Daemon& daemon) {
  if (daemon.options.etcd.empty()) return;
  const auto all = checkpoint::ListCheckpoints(folder.path());
  if (all.ok()) daemon.newest_checkpoint = all->empty() ? 0 : all->front().number;
}

void CopyToStandby(const checkpoint::Folder& folder, const Daemon& daemon) {
  const absl::Status status = CopyWhatItLacks(folder.path(), daemon);
  if (status.ok() || absl::IsNotFound(status) || absl::IsUnavailable(status)) return;
  Log(LogLevel::kError,
      absl::StrFormat("the checkpoint was not copied to the standby: %s", status.message()));
}

Filed Mirror::Do(const Filing& filing) {
  MutexLock lock(mu_);
  if (folder_ == nullptr) return {absl::UnavailableError("it is no longer the standby")};
  if (filing.kind != Filing::Kind::kList) return {Change(filing)};
  const auto all = checkpoint::ListCheckpoints(folder_->path());
  Filed filed = {all.status()};
  for (const checkpoint::Listed& one : all.value_or(std::vector<checkpoint::Listed>()))
    filed.manifests[one.number] = one.manifest.value_or("");
  return filed;
}

absl::Status Mirror::Change(const Filing& filing) {
  const std::string path = checkpoint::CheckpointPath(folder_->path(), filing.checkpoint);
  const std::string part = checkpoint::PartPath(path, daemon_.shard);
  if (filing.kind == Filing::Kind::kPrune) return folder_->Prune(filing.keep, filing.checkpoint);
  if (filing.kind == Filing::Kind::kWrite) {
    if (absl::StrContains(filing.name, '/'))
      return InvalidArgument("%s is not the name of a file", Quote(filing.name));
    if (filing.offset == 0) GP_RETURN_IF_ERROR(checkpoint::MakeFolders(part));
    GP_ASSIGN_OR_RETURN(const checkpoint::File file,
                        checkpoint::File::OpenToChange(absl::StrCat(part, "/", filing.name)));
    GP_RETURN_IF_ERROR(file.Write(filing.offset, filing.bytes));
    return filing.offset + filing.bytes.size() < filing.size ? absl::OkStatus() : file.Sync();
  }
  if (filing.kind == Filing::Kind::kClear) {
    GP_ASSIGN_OR_RETURN(const bool is_finished, checkpoint::Exists(checkpoint::ManifestPath(path)));
    GP_RETURN_IF_ERROR(is_finished ? folder_->SetAside(filing.checkpoint)
                                   : checkpoint::Remove(path));
  } else {
    GP_RETURN_IF_ERROR(checkpoint::SyncFolder(part));
    GP_RETURN_IF_ERROR(folder_->AdoptManifest(filing.checkpoint, filing.bytes));
  }
  NoteNewestCheckpoint(*folder_, daemon_);
  return absl::OkStatus();
}

void Mirror::Close() {
  MutexLock lock(mu_);
  folder_.reset();
}

}  // namespace gradpool::server
