// The folder in which a shard keeps its checkpoints.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "checkpoint/contents.h"
#include "checkpoint/documents.h"
#include "checkpoint/file.h"
#include "checkpoint/layers.h"
#include "checkpoint/lock.h"
#include "spec/placement.h"

namespace gradpool::checkpoint {

class Reader;

struct Listed {
  bool IsDiverging(const std::string& model) const {
    return absl::c_linear_search(diverging, model);
  }

  int64_t number = 0;
  // All but `manifest` are as in Manifest, and empty if that cannot be read.
  std::string tag;
  absl::Time written;
  Steps steps;  // Of each model and accumulator.
  // Its text. DataLoss if it is damaged, and FailedPrecondition if its format is newer.
  absl::StatusOr<std::string> manifest;
  absl::Time since;
  bool is_interim = false;
  std::vector<std::string> diverging;
  Origins origins;
  uint64_t bytes = 0;  // In this folder.
  FileSizes files;     // Those bytes. Other checkpoints may have some of the same files.
};

CheckpointInfo InfoOf(const Listed& listed);
// Leaves out those whose manifest cannot be read.
std::vector<CheckpointInfo> InfoOf(const std::vector<Listed>& all);

// NotFound, for someone who may have named the wrong folder.
absl::Status NoCheckpointIn(const std::string& folder);

uint64_t BytesWithNoTag(const std::vector<Listed>& all);

// As Folder::List, with no lock, so a server may be using the folder. Checkpoints that are in
// `sizes`, by their numbers, are not measured again.
absl::StatusOr<std::vector<Listed>> ListCheckpoints(const std::string& folder,
                                                    const std::map<int64_t, FileSizes>& sizes = {});

// Each shard writes a part of a checkpoint, which counts once shard 0 has committed it. The shards
// of one cluster may share a folder, or each have their own.
//
// The methods block. Call them from one thread at a time.
class Folder {
 public:
  // Creates it if need be. AlreadyExists while another Folder has it open for the same index.
  static absl::StatusOr<Folder> Open(const std::string& path, Shard shard);

  const std::string& path() const { return path_; }

  // Above every number in the folder, those that are unfinished or set aside included.
  absl::StatusOr<int64_t> NextNumber();

  // Writes and syncs this shard's files, in place of any that are unfinished, and lets go of each
  // tensor once it is written. Returns a small receipt for Commit. A failure leaves no file, and is
  // AlreadyExists if the number is a committed checkpoint's.
  absl::StatusOr<std::string> WritePart(int64_t number, Contents contents);

  // On shard 0, with each shard's receipt in any order. They must agree on every model's step.
  absl::StatusOr<Listed> Commit(int64_t number, const std::vector<std::string>& receipts,
                                const std::string& tag, bool is_interim = false);
  // Keeps a copy of a committed manifest beside this shard's part, unless there is one.
  absl::Status AdoptManifest(int64_t number, const std::string& manifest);
  // Removes this shard's files, unless the checkpoint has a manifest here.
  void Discard(int64_t number);

  // Those that have a manifest, newest first.
  absl::StatusOr<std::vector<Listed>> List();
  // The bytes that the disk has for checkpoints with no tag, with those that they use. UINT64_MAX
  // if that is not known.
  uint64_t Room();
  // Whether there is anything that is, or may have been, a committed checkpoint.
  absl::StatusOr<bool> HasRemains();

  // This shard's share, with its checksums verified. Tables are read and verified as their batches
  // are asked for. A checkpoint of another number of shards is cut anew, and needs all its parts.
  // Unless `only` is empty, just what has that name is read.
  //
  //   DataLoss            a file is damaged or missing
  //   NotFound            the folder is the wrong one, or lacks another shard's whole part
  //   FailedPrecondition  the format is newer
  //
  // Any other code is trouble that says nothing of the checkpoint, such as a lack of permission.
  absl::StatusOr<Contents> Read(int64_t number, const std::string& manifest,
                                const std::string& only = "");

  // Renames it, so that it is never listed or pruned. Does nothing if it is not there.
  absl::Status SetAside(int64_t number);

  // Removes what is numbered below `below` and is not in `keep`, finished or not. It leaves one
  // with a tag or a newer format alone, and sets aside a damaged manifest's checkpoint, which may
  // have had a tag.
  absl::Status Prune(const std::set<int64_t>& keep, int64_t below);

 private:
  Folder(std::string path, Shard shard, std::unique_ptr<FolderLock> lock);

  absl::Status PutManifest(const std::string& checkpoint, const std::string& text) const;
  // So that the next checkpoint can build on the tables that have been read.
  void NoteTables(const Reader& reader, Contents& contents);
  absl::Status PruneOne(int64_t number);
  absl::StatusOr<bool> HasAnyOwnPart() const;

  std::string path_;
  Shard shard_;
  std::unique_ptr<FolderLock> lock_;
  std::map<int64_t, FileSizes> sizes_;  // Of those that were listed last, by number.
  TablesOnDisk tables_;                 // Those that were last written or read.
};

}  // namespace gradpool::checkpoint
