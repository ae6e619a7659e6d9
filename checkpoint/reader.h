// Reads a checkpoint's folder, which may hold anything at all. It takes no lock and changes
// nothing.
#pragma once

#include <cstdint>
#include <map>
#include <new>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/status.h"
#include "checkpoint/contents.h"
#include "checkpoint/documents.h"
#include "checkpoint/file.h"
#include "checkpoint/layers.h"
#include "checkpoint/pieces.h"

namespace gradpool::checkpoint {

// What `read()` returns, or ResourceExhausted if it runs out of memory.
template <typename Read>
auto WithinMemory(const std::string& path, Read read) -> decltype(read()) {
  try {
    return read();
  } catch (const std::bad_alloc&) {
    return Failure(absl::StatusCode::kResourceExhausted, "there is not enough memory to read %s",
                   QuotePath(path));
  }
}

// The text of a checkpoint's manifest, unchecked. No value if the checkpoint is unfinished.
absl::StatusOr<std::optional<std::string>> ReadManifestText(const std::string& checkpoint);

// Failures are as Folder::Read's.
class Reader {
 public:
  Reader(std::string checkpoint, Manifest manifest)
      : checkpoint_(std::move(checkpoint)), manifest_(std::move(manifest)) {}

  int shards() const { return static_cast<int>(manifest_.parts.size()); }

  // Checks every byte of one shard's part, and returns how many there are.
  absl::StatusOr<uint64_t> Verify(int shard) const;

  // The share of `shard`, whose count may be any. Unless `only` is empty, just what has that name.
  absl::StatusOr<Contents> ReadShare(Shard shard, const std::string& only = "");

  // Reads the parts of all shards, which the calls below then draw on.
  absl::Status LoadAll();
  // These require a model, and a table, that the checkpoint has.
  const ModelEntry& EntryOf(const std::string& model) const;  // The first part's.
  absl::StatusOr<std::map<std::string, std::vector<SavedPiece>>> VariablesOf(
      const std::string& model) const;
  absl::StatusOr<int64_t> CountRows(const std::string& model, const std::string& table) const;
  // In each of the parts that are drawn on.
  std::vector<TableFiles> FilesOf(const std::string& model, const std::string& table) const;

 private:
  std::string PathOf(int shard) const;
  absl::StatusOr<Part> ReadPart(int shard) const;
  absl::StatusOr<SavedModel> ReadModel(const std::string& name, Shard shard) const;
  absl::StatusOr<SavedAccumulator> ReadAccumulator(const AccumulatorEntry& entry) const;

  std::string checkpoint_;
  Manifest manifest_;
  std::map<int, Part> parts_;  // Those that are drawn on.
};

}  // namespace gradpool::checkpoint
