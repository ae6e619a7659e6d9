// Reads a checkpoint's folder, which may hold anything at all. It takes no lock and changes
// nothing.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/contents.h"
#include "checkpoint/documents.h"
#include "checkpoint/pieces.h"

namespace gradpool::checkpoint {

// The text of a checkpoint's manifest, unchecked. No value if the checkpoint is unfinished.
absl::StatusOr<std::optional<std::string>> ReadManifestText(const std::string& checkpoint);

// Failures are as Folder::Read's.
class Reader {
 public:
  Reader(std::string checkpoint, Manifest manifest)
      : checkpoint_(std::move(checkpoint)), manifest_(std::move(manifest)) {}

  const Manifest& manifest() const { return manifest_; }
  int shards() const { return static_cast<int>(manifest_.parts.size()); }

  // Checks every byte of one shard's part, and returns how many there are.
  absl::StatusOr<uint64_t> Verify(int shard);

  // The share of `shard`, whose count may be any.
  absl::StatusOr<Contents> ReadShare(Shard shard);

  // Reads the parts of all shards, which the calls below then draw on.
  absl::Status LoadAll();
  // These require a model, and a table, that the checkpoint has.
  const ModelSpec& SpecOf(const std::string& model) const;
  absl::StatusOr<std::map<std::string, std::vector<SavedPiece>>> VariablesOf(
      const std::string& model) const;
  // It may outlive this.
  RowBatches RowsOf(const std::string& model, const std::string& table, Shard shard) const;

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
