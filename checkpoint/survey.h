// Looking into a data folder with no server. Nothing here takes a lock or changes a checkpoint, so
// a server may be using the folder.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/documents.h"

namespace gradpool::checkpoint {

struct Surveyed {
  std::string path;
  std::optional<int64_t> number;  // No value for a checkpoint whose own folder was named.
  bool set_aside = false;
  // With no manifest and no problem, it is unfinished.
  std::optional<Manifest> manifest;
  std::vector<absl::Status> problems;

  // These two are filled in by Verify.
  std::vector<int> shards;  // Whose parts are here.
  uint64_t bytes = 0;       // Of the parts that are sound.
};

// Reads the manifests in a data folder, newest first. `path` may also be one checkpoint's folder.
absl::StatusOr<std::vector<Surveyed>> Survey(const std::string& path);

// Checks every byte of the parts that are here. A part that is not counts as a problem only if one
// of `all` has that shard's, for each shard may have a folder of its own. A checkpoint that is
// pruned meanwhile becomes an unfinished one.
void Verify(Surveyed& checkpoint, const std::vector<Surveyed>& all);

}  // namespace gradpool::checkpoint
