// Taking one model or accumulator back from an earlier checkpoint.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/folder.h"

namespace gradpool::checkpoint {

// As the wire's RestoreRequest.
struct Wish {
  std::string name;
  std::optional<int64_t> number;
  std::string tag;
};

// The one to take it from, of a folder's checkpoints, newest first. NotFound says what there is.
absl::StatusOr<Listed> ChooseSource(const std::vector<Listed>& all, const Wish& wish);

// For a folder that no server has open, with the parts of all shards. Writes a checkpoint that is
// the newest one but for what is taken back, and removes none. Returns the source.
absl::StatusOr<Listed> TakeBack(Folder& folder, const Wish& wish);

}  // namespace gradpool::checkpoint
