#include "checkpoint/folder.h"

#include <unistd.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text/log.h"
#include "checkpoint/layout.h"
#include "checkpoint/reader.h"
#include "checkpoint/writer.h"

namespace gradpool::checkpoint {
namespace {

// From then on, checkpoints of which none has a manifest are not just a first that was cut short.
std::string MarkPath(const std::string& folder) { return folder + "/has-committed"; }

Listed ListedFrom(int64_t number, const Manifest& manifest, std::string text) {
  Listed listed = {number,          manifest.tag,   manifest.written,    manifest.models,
                   std::move(text), manifest.since, manifest.is_interim, manifest.diverging,
                   manifest.origins};
  listed.steps.insert(manifest.accumulators.begin(), manifest.accumulators.end());
  return listed;
}

// No value if it is unfinished.
std::optional<Listed> Look(const std::string& folder, int64_t number) {
  const std::string checkpoint = CheckpointPath(folder, number);
  const absl::StatusOr<std::optional<std::string>> text = ReadManifestText(checkpoint);
  if (!text.ok()) return Listed{.number = number, .manifest = text.status()};
  if (!*text) return std::nullopt;
  const absl::StatusOr<Manifest> manifest = ParseManifest(**text, ManifestPath(checkpoint));
  if (!manifest.ok()) return Listed{.number = number, .manifest = manifest.status()};
  return ListedFrom(number, *manifest, **text);
}

absl::StatusOr<Manifest> ManifestOf(int64_t number, int shards,
                                    const std::vector<std::string>& texts) {
  std::map<int64_t, Receipt> receipts;
  for (const std::string& text : texts) {
    GP_ASSIGN_OR_RETURN(Receipt receipt, ParseReceipt(text));
    if (receipt.number == number && receipt.shards == shards) receipts[receipt.shard] = receipt;
  }
  Manifest manifest;
  for (int shard = 0; shard < shards; ++shard) {
    if (!receipts.contains(shard)) {
      return InvalidArgument("checkpoint %d has no part from shard %d", number, shard);
    }
    if (receipts[shard].models != receipts[0].models) {
      return InvalidArgument("in checkpoint %d, shard %d has other models or steps than shard 0",
                             number, shard);
    }
    manifest.parts.push_back(receipts[shard].part);
  }
  manifest.models = receipts[0].models;
  manifest.accumulators = receipts[0].accumulators;
  manifest.diverging = receipts[0].diverging;
  manifest.origins = receipts[0].origins;
  return manifest;
}

}  // namespace

CheckpointInfo InfoOf(const Listed& listed) {
  return {
      listed.number, listed.tag,       std::max(absl::Now() - listed.written, absl::ZeroDuration()),
      listed.steps,  listed.diverging, listed.bytes};
}

std::vector<CheckpointInfo> InfoOf(const std::vector<Listed>& all) {
  std::vector<CheckpointInfo> infos;
  for (const Listed& one : all) {
    if (one.manifest.ok()) infos.push_back(InfoOf(one));
  }
  return infos;
}

absl::Status NoCheckpointIn(const std::string& folder) {
  return Failure(absl::StatusCode::kNotFound,
                 "%s has no checkpoint that can be restored. By default a daemon's folder is "
                 "gradpool-data/PORT, under where it was started",
                 QuotePath(folder));
}

uint64_t BytesWithNoTag(const std::vector<Listed>& all) {
  FileSizes files;
  for (const Listed& one : all) {
    if (one.tag.empty()) files.insert(one.files.begin(), one.files.end());
  }
  return TotalOf(files);
}

absl::StatusOr<std::vector<Listed>> ListCheckpoints(const std::string& folder,
                                                    const std::map<int64_t, FileSizes>& sizes) {
  GP_ASSIGN_OR_RETURN(const std::vector<Found> all, FindCheckpoints(folder));
  std::vector<Listed> list;
  for (const Found& found : all) {
    std::optional<Listed> listed = found.set_aside ? std::nullopt : Look(folder, found.number);
    if (!listed) continue;
    const auto size = sizes.find(found.number);
    listed->files = size != sizes.end() ? size->second : FilesUnder(found.path);
    listed->bytes = TotalOf(listed->files);
    list.push_back(*std::move(listed));
  }
  return list;
}

Folder::Folder(std::string path, Shard shard, std::unique_ptr<FolderLock> lock)
    : path_(std::move(path)), shard_(shard), lock_(std::move(lock)) {}

absl::StatusOr<Folder> Folder::Open(const std::string& path, Shard shard) {
  if (path.empty() || path.find('\0') != std::string::npos) {
    return InvalidArgument("%s cannot be the path of a folder", QuotePath(path));
  }
  if (Exists(ManifestPath(path)).value_or(false)) {
    return InvalidArgument(
        "%s is one checkpoint, and no data folder. To start from it, put it into an empty folder "
        "under a name such as checkpoint-00000001, and pass that folder",
        QuotePath(path));
  }
  SurviveFileSizeLimit();
  GP_RETURN_IF_ERROR(MakeFolders(path));
  // The process may change its working directory.
  const std::string absolute = Absolute(path);
  auto lock = FolderLock::Take(LockPath(absolute, shard));
  if (absl::IsAlreadyExists(lock.status())) {
    return Failure(lock.status().code(),
                   "the folder %s is in use by another gradpool server: %s. Stop that one, or "
                   "choose another --data-dir",
                   QuotePath(path), lock.status().message());
  }
  GP_RETURN_IF_ERROR(lock.status());
  GP_RETURN_IF_ERROR(CheckWritable(absolute));
  if (shard.index == 0 && (*lock)->follows_a_crash()) {
    Log(LogLevel::kWarning, "the last server on " + QuotePath(path) +
                                " crashed or was killed, so any steps after the newest checkpoint "
                                "are lost, unless another daemon of its shard has them");
  }
  GP_ASSIGN_OR_RETURN(const std::vector<Found> all, FindCheckpoints(absolute));
  for (const Found& found : all) {
    if (shard.index > 0 || found.set_aside || Exists(ManifestPath(found.path)).value_or(true))
      continue;
    Log(LogLevel::kWarning,
        QuotePath(found.path) + " has no manifest, so it counts as unfinished and will be pruned");
  }
  return Folder(absolute, shard, *std::move(lock));
}

absl::StatusOr<int64_t> Folder::NextNumber() {
  GP_ASSIGN_OR_RETURN(const std::vector<Found> all, FindCheckpoints(path_));
  return all.empty() ? 1 : all.front().number + 1;
}

absl::StatusOr<std::string> Folder::WritePart(int64_t number, Contents contents) {
  GP_RETURN_IF_ERROR(lock_->Check());
  const std::string checkpoint = CheckpointPath(path_, number);
  GP_ASSIGN_OR_RETURN(const bool committed, Exists(ManifestPath(checkpoint)));
  if (committed) {
    return Failure(absl::StatusCode::kAlreadyExists, "%s is a finished checkpoint already",
                   QuotePath(checkpoint));
  }
  const auto write = [&]() -> absl::StatusOr<std::string> {
    const std::string part = PartPath(checkpoint, shard_);
    GP_RETURN_IF_ERROR(Remove(part));
    GP_RETURN_IF_ERROR(MakeFolders(part));
    // Another shard may have made the checkpoint's folder, and not have synced this one yet.
    GP_RETURN_IF_ERROR(SyncFolder(path_));
    GP_ASSIGN_OR_RETURN(Receipt receipt, WriteContents(part, shard_, std::move(contents), tables_));
    receipt.number = number;
    return ToText(receipt);
  };
  absl::StatusOr<std::string> receipt = write();
  if (receipt.ok()) return receipt;
  // Other shards may be about to make their parts in the checkpoint's folder.
  shard_.count == 1 ? Discard(number) : Remove(PartPath(checkpoint, shard_)).IgnoreError();
  return receipt;
}

absl::Status Folder::PutManifest(const std::string& checkpoint, const std::string& text) const {
  GP_RETURN_IF_ERROR(lock_->Check());
  const std::string draft = absl::StrCat(ManifestPath(checkpoint), ".", shard_.index, ".tmp");
  absl::Status status = WriteText(draft, text);
  if (status.ok()) status = Rename(draft, ManifestPath(checkpoint));
  if (!status.ok()) Remove(draft).IgnoreError();
  return status;
}

absl::StatusOr<Listed> Folder::Commit(int64_t number, const std::vector<std::string>& receipts,
                                      const std::string& tag, bool is_interim) {
  GP_ASSIGN_OR_RETURN(Manifest manifest, ManifestOf(number, shard_.count, receipts));
  manifest.tag = tag;
  manifest.is_interim = is_interim;
  manifest.since = manifest.written = absl::Now();
  GP_ASSIGN_OR_RETURN(const std::vector<Found> all, FindCheckpoints(path_));
  for (const Found& found : all) {
    const std::optional<Listed> earlier = Look(path_, found.number);
    if (!earlier || !earlier->manifest.ok()) continue;
    manifest.since = earlier->since;
    break;
  }
  GP_ASSIGN_OR_RETURN(std::string text, ToText(manifest));
  const std::string checkpoint = CheckpointPath(path_, number);
  if (absl::Status status = PutManifest(checkpoint, text); !status.ok()) {
    // The rename may have been done and its sync not. The shards are about to discard their parts.
    if (lock_->Check().ok()) Remove(ManifestPath(checkpoint)).IgnoreError();
    return status;
  }
  if (!Exists(MarkPath(path_)).value_or(false)) WriteText(MarkPath(path_), "").IgnoreError();
  Listed listed = ListedFrom(number, manifest, std::move(text));
  listed.files = sizes_[number] = FilesUnder(checkpoint);
  listed.bytes = TotalOf(listed.files);
  return listed;
}

absl::Status Folder::AdoptManifest(int64_t number, const std::string& manifest) {
  const std::string checkpoint = CheckpointPath(path_, number);
  if (ReadManifestText(checkpoint).value_or(std::nullopt) == manifest) return absl::OkStatus();
  GP_RETURN_IF_ERROR(ParseManifest(manifest, ManifestPath(checkpoint)).status());
  return PutManifest(checkpoint, manifest);
}

void Folder::Discard(int64_t number) {
  const std::string checkpoint = CheckpointPath(path_, number);
  if (!lock_->Check().ok() || Exists(ManifestPath(checkpoint)).value_or(true)) return;
  if (const absl::Status status = Remove(PartPath(checkpoint, shard_)); !status.ok()) {
    Log(LogLevel::kWarning, std::string(status.message()));
  }
  // It stays if other shards have their parts in it.
  rmdir(checkpoint.c_str());
}

absl::StatusOr<std::vector<Listed>> Folder::List() {
  GP_ASSIGN_OR_RETURN(std::vector<Listed> list, ListCheckpoints(path_, sizes_));
  sizes_.clear();
  for (const Listed& listed : list) sizes_[listed.number] = listed.files;
  return list;
}

uint64_t Folder::Room() {
  const std::optional<uint64_t> free = FreeBytesAt(path_);
  const absl::StatusOr<std::vector<Listed>> all = List();
  return free && all.ok() ? *free + BytesWithNoTag(*all) : UINT64_MAX;
}

absl::StatusOr<bool> Folder::HasRemains() {
  GP_ASSIGN_OR_RETURN(const std::vector<Found> all, FindCheckpoints(path_));
  GP_ASSIGN_OR_RETURN(const bool has_committed, Exists(MarkPath(path_)));
  return has_committed ? !all.empty() : std::ranges::any_of(all, &Found::set_aside);
}

absl::StatusOr<bool> Folder::HasAnyOwnPart() const {
  GP_ASSIGN_OR_RETURN(const std::vector<Found> all, FindCheckpoints(path_));
  return std::ranges::any_of(all, [&](const Found& found) {
    return Exists(PartPath(found.path, shard_)).value_or(false);
  });
}

void Folder::NoteTables(const Reader& reader, Contents& contents) {
  for (auto& [name, model] : contents.models) {
    for (const auto& [table, batches] : model.tables) {
      std::vector<TableFiles> files = reader.FilesOf(name, table);
      if (files.size() == 1)
        tables_[model.increments[table].snapshot = RandomId()] = std::move(files[0]);
    }
  }
}

absl::StatusOr<Contents> Folder::Read(int64_t number, const std::string& manifest,
                                      const std::string& only) {
  const std::string checkpoint = CheckpointPath(path_, number);
  GP_ASSIGN_OR_RETURN(Manifest parsed, ParseManifest(manifest, ManifestPath(checkpoint)));
  Reader reader(checkpoint, std::move(parsed));
  absl::StatusOr<Contents> contents = reader.ReadShare(shard_, only);
  if (contents.ok() && reader.shards() == shard_.count) NoteTables(reader, *contents);
  if (!absl::IsNotFound(contents.status())) return contents;

  if (!Exists(checkpoint).value_or(true) && Exists(SetAsidePath(checkpoint, 0)).value_or(false)) {
    return Damaged(checkpoint, "it has been set aside");
  }
  if (reader.shards() != shard_.count || Exists(PartPath(checkpoint, shard_)).value_or(true)) {
    return contents;
  }
  // A mistake in mounting the volumes must not have every checkpoint set aside.
  GP_ASSIGN_OR_RETURN(const bool was_ours, HasAnyOwnPart());
  if (was_ours || shard_.count == 1) return absl::DataLossError(contents.status().message());
  return Failure(
      absl::StatusCode::kNotFound,
      "%s, and the folder has nothing else from shard %d. Is it that shard's --data-dir?",
      contents.status().message(), shard_.index);
}

absl::Status Folder::SetAside(int64_t number) {
  GP_RETURN_IF_ERROR(lock_->Check());
  const std::string checkpoint = CheckpointPath(path_, number);
  int taken = 0;
  while (Exists(SetAsidePath(checkpoint, taken)).value_or(false)) ++taken;
  const absl::Status status = Rename(checkpoint, SetAsidePath(checkpoint, taken));
  return Exists(checkpoint).value_or(true) ? status : absl::OkStatus();
}

absl::Status Folder::PruneOne(int64_t number) {
  const std::string checkpoint = CheckpointPath(path_, number);
  if (const std::optional<Listed> listed = Look(path_, number)) {
    const absl::Status& status = listed->manifest.status();
    if (absl::IsFailedPrecondition(status)) return absl::OkStatus();
    if (absl::IsDataLoss(status)) {
      Log(LogLevel::kError, absl::StrCat(status.message(), ", so its checkpoint is set aside"));
      return SetAside(number);
    }
    GP_RETURN_IF_ERROR(status);
    if (!listed->tag.empty()) return absl::OkStatus();
    // From here on it is unfinished, and not damaged, whenever the power goes.
    GP_RETURN_IF_ERROR(Remove(ManifestPath(checkpoint)));
  }
  return Remove(checkpoint);
}

absl::Status Folder::Prune(const std::set<int64_t>& keep, int64_t below) {
  GP_RETURN_IF_ERROR(lock_->Check());
  GP_ASSIGN_OR_RETURN(const std::vector<Found> all, FindCheckpoints(path_));
  absl::Status status;
  for (const Found& found : all) {
    if (found.set_aside || found.number >= below || keep.contains(found.number)) continue;
    status.Update(PruneOne(found.number));
  }
  return status;
}

}  // namespace gradpool::checkpoint
