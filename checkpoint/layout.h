// What the files and tensors of a checkpoint are called. Users' names are in no path.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "spec/placement.h"

namespace gradpool::checkpoint {

// A checkpoint's folder: finished, unfinished or set aside.
struct Found {
  int64_t number = 0;
  bool set_aside = false;
  std::string path;
};

// Those in `folder`, newest first. Whatever else it holds is none of gradpool's business.
absl::StatusOr<std::vector<Found>> FindCheckpoints(const std::string& folder);

std::string LockPath(const std::string& folder, Shard shard);
std::string IdPath(const std::string& folder, Shard shard);
std::string CheckpointPath(const std::string& folder, int64_t number);
// Where a checkpoint goes when it is set aside, if the `taken` names before this one are taken.
std::string SetAsidePath(const std::string& checkpoint, int taken);
std::string ManifestPath(const std::string& checkpoint);
std::string PartPath(const std::string& checkpoint, Shard shard);
std::string PartDocumentPath(const std::string& part);
std::string TensorFilePath(const std::string& part, uint64_t number);

// A variable's tensors have the keys "value/NAME" and, say, "exp_avg/NAME".
inline constexpr char kValueRole[] = "value";
inline std::string KeyOf(const std::string& role, const std::string& variable) {
  return role + "/" + variable;
}

// Those of a table's batch are these, and the names of its state. Only some have the third.
inline constexpr char kIdsKey[] = "ids";
inline constexpr char kValuesKey[] = "values";
inline constexpr char kRemovedKey[] = "removed";

// An accumulator's. A dense one has only the first.
inline constexpr char kSumKey[] = "sum";
inline constexpr char kIndicesKey[] = "indices";
inline constexpr char kRowCountsKey[] = "row_counts";

}  // namespace gradpool::checkpoint
