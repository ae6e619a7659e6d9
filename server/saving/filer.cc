#include "server/saving/filer.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/random.h"
#include "base/system/text_file.h"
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

// The files that the standby has already, by their inodes here: a checkpoint, and the name in it.
using Known = std::map<uint64_t, std::pair<int64_t, std::string>>;

void AddFiles(const std::string& part, int64_t number, Known& known) {
  for (const std::string& name :
       checkpoint::ListFolder(part).value_or(std::vector<std::string>())) {
    if (const auto inode = checkpoint::InodeOf(absl::StrCat(part, "/", name)))
      known.try_emplace(*inode, number, name);
  }
}

bool LinkIfKnown(const std::string& part, int64_t number, const std::string& name,
                 const Known& known, const Daemon& daemon) {
  const auto inode = checkpoint::InodeOf(absl::StrCat(part, "/", name));
  if (!inode || !known.contains(*inode)) return false;
  const auto& [origin, its_name] = known.at(*inode);
  return AskStandby(daemon, {.kind = Filing::Kind::kLink,
                             .checkpoint = number,
                             .name = name,
                             .bytes = its_name,
                             .origin = origin})
      .outcome.ok();
}

absl::Status CopyCheckpoint(const std::string& part, const checkpoint::Listed& listed,
                            const Known& known, const Daemon& daemon) {
  using enum Filing::Kind;
  GP_RETURN_IF_ERROR(AskStandby(daemon, {kClear, listed.number}).outcome);
  GP_ASSIGN_OR_RETURN(const std::vector<std::string> names, checkpoint::ListFolder(part));
  for (const std::string& name : names) {
    if (LinkIfKnown(part, listed.number, name, known, daemon)) continue;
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

absl::Status SetFolderId(const checkpoint::Folder& folder, Daemon& daemon, uint64_t id) {
  if (id == daemon.folder_id) return absl::OkStatus();
  GP_RETURN_IF_ERROR(checkpoint::WriteText(checkpoint::IdPath(folder.path(), daemon.shard),
                                           absl::StrCat(id, "\n")));
  GP_RETURN_IF_ERROR(checkpoint::SyncFolder(folder.path()));
  daemon.folder_id = id;
  return absl::OkStatus();
}

}  // namespace

absl::Status NoteFolderId(const checkpoint::Folder& folder, Daemon& daemon) {
  if (daemon.options.etcd.empty()) return absl::OkStatus();
  uint64_t id = 0;
  if (!absl::SimpleAtoi(ReadTextFile(checkpoint::IdPath(folder.path(), daemon.shard)).value_or(""),
                        &id))
    return SetFolderId(folder, daemon, RandomId());
  daemon.folder_id = id;
  return absl::OkStatus();
}

void NoteNewestCheckpoint(const checkpoint::Folder& folder, Daemon& daemon) {
  if (daemon.options.etcd.empty()) return;
  const auto all = checkpoint::ListCheckpoints(folder.path());
  if (all.ok()) daemon.newest_checkpoint = all->empty() ? 0 : all->front().number;
}

Filer::Filer(Daemon& daemon, std::shared_ptr<checkpoint::Folder> folder)
    : daemon_(daemon), path_(folder ? folder->path() : ""), folder_(std::move(folder)) {}

bool Filer::Copy(bool with_history) {
  if (path_.empty()) return false;
  MutexLock lock(mu_);
  const absl::StatusOr<bool> copied = CopyWhatItLacks(with_history);
  const absl::Status& status = copied.status();
  // The first two say that there is no standby. An older checkpoint may be pruned at any time.
  const bool is_fault = !status.ok() && !absl::IsNotFound(status) && !absl::IsUnavailable(status) &&
                        !(with_history && absl::IsDataLoss(status));
  MutexLock telling(warning_mu_);
  warning_ = is_fault
                 ? absl::StrCat("a checkpoint was not copied to the standby: ", status.message())
                 : "";
  if (is_fault) Log(LogLevel::kError, warning_);
  return copied.value_or(false);
}

std::string Filer::warning() const {
  MutexLock lock(warning_mu_);
  return warning_;
}

absl::StatusOr<bool> Filer::CopyWhatItLacks(bool with_history) {
  GP_ASSIGN_OR_RETURN(const std::vector<checkpoint::Listed> all,
                      checkpoint::ListCheckpoints(path_));
  Filed theirs = AskStandby(daemon_, {.kind = Filing::Kind::kList, .folder_id = daemon_.folder_id});
  GP_RETURN_IF_ERROR(theirs.outcome);
  if (all.empty()) return false;
  std::set<int64_t> pruned = had_;
  for (const checkpoint::Listed& one : all) {
    pruned.erase(one.number);
    had_.insert(one.number);
  }
  Filing prune = {Filing::Kind::kPrune, all.front().number};
  for (const auto& [number, manifest] : theirs.manifests) {
    if (!pruned.contains(number)) prune.keep.insert(number);
    // It wrote that as a primary, and the job has gone on from an earlier one.
    if (number > prune.checkpoint)
      GP_RETURN_IF_ERROR(AskStandby(daemon_, {Filing::Kind::kClear, number}).outcome);
  }
  const auto part_of = [&](const checkpoint::Listed& one) {
    return checkpoint::PartPath(checkpoint::CheckpointPath(path_, one.number), daemon_.shard);
  };
  Known known;
  for (const checkpoint::Listed& one : all) {
    if (one.manifest.ok() && theirs.manifests[one.number] == *one.manifest)
      AddFiles(part_of(one), one.number, known);
  }
  bool has_copied_history = false;
  for (const checkpoint::Listed& one : all) {
    const std::string part = part_of(one);
    if (!one.manifest.ok() || theirs.manifests[one.number] == *one.manifest ||
        !checkpoint::Exists(part).value_or(false))
      continue;
    const bool is_history = one.number != prune.checkpoint && one.tag.empty();
    if (is_history && (!with_history || std::exchange(has_copied_history, true))) continue;
    GP_RETURN_IF_ERROR(CopyCheckpoint(part, one, known, daemon_));
    AddFiles(part, one.number, known);
    prune.keep.insert(one.number);
  }
  GP_RETURN_IF_ERROR(AskStandby(daemon_, std::move(prune)).outcome);
  for (const int64_t number : pruned) had_.erase(number);
  return has_copied_history;
}

Filed Filer::Do(const Filing& filing) {
  MutexLock lock(mu_);
  if (folder_ == nullptr) return {absl::UnavailableError("it is no longer the standby")};
  if (filing.kind != Filing::Kind::kList) return {Change(filing)};
  const auto all = checkpoint::ListCheckpoints(folder_->path());
  Filed filed = {all.status()};
  filed.outcome.Update(SetFolderId(*folder_, daemon_, filing.folder_id));
  for (const checkpoint::Listed& one : all.value_or(std::vector<checkpoint::Listed>()))
    filed.manifests[one.number] = one.manifest.value_or("");
  return filed;
}

absl::Status Filer::Change(const Filing& filing) {
  const std::string path = checkpoint::CheckpointPath(folder_->path(), filing.checkpoint);
  const std::string part = checkpoint::PartPath(path, daemon_.shard);
  if (filing.kind == Filing::Kind::kPrune) return folder_->Prune(filing.keep, filing.checkpoint);
  if (absl::StrContains(filing.name, '/'))
    return InvalidArgument("%s is not the name of a file", Quote(filing.name));
  if (filing.kind == Filing::Kind::kLink) {
    if (absl::StrContains(filing.bytes, '/'))
      return InvalidArgument("%s is not the name of a file", Quote(filing.bytes));
    GP_RETURN_IF_ERROR(checkpoint::MakeFolders(part));
    const std::string origin = checkpoint::CheckpointPath(folder_->path(), filing.origin);
    return checkpoint::Link(
        absl::StrCat(checkpoint::PartPath(origin, daemon_.shard), "/", filing.bytes),
        absl::StrCat(part, "/", filing.name));
  }
  if (filing.kind == Filing::Kind::kWrite) {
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

void Filer::StopFiling() {
  MutexLock lock(mu_);
  folder_.reset();
}

}  // namespace gradpool::server
