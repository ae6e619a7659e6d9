#include "checkpoint/layout.h"

#include <algorithm>
#include <functional>
#include <tuple>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "checkpoint/file.h"

namespace gradpool::checkpoint {
namespace {

constexpr std::string_view kPrefix = "checkpoint-";
constexpr char kSetAsideSuffix[] = ".damaged";
// Leaves the numbers room to rise.
constexpr int64_t kMaxNumber = INT64_MAX / 2;

}  // namespace

absl::StatusOr<std::vector<Found>> FindCheckpoints(const std::string& folder) {
  GP_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  std::vector<Found> all;
  for (const std::string& name : names) {
    if (!name.starts_with(kPrefix)) continue;
    Found found = {.path = absl::StrCat(folder, "/", name)};
    const std::string digits = name.substr(kPrefix.size(), name.find('.') - kPrefix.size());
    if (!absl::SimpleAtoi(digits, &found.number)) continue;
    if (found.number < 0 || found.number > kMaxNumber) continue;
    const std::string usual = CheckpointPath(folder, found.number);
    found.set_aside = found.path.starts_with(usual + kSetAsideSuffix);
    if (found.set_aside || found.path == usual) all.push_back(std::move(found));
  }
  std::ranges::sort(all, std::greater(),
                    [](const Found& one) { return std::tie(one.number, one.path); });
  return all;
}

std::string LockPath(const std::string& folder, Shard shard) {
  return absl::StrFormat("%s/shard-%d.lock", folder, shard.index);
}

std::string IdPath(const std::string& folder, Shard shard) {
  return absl::StrFormat("%s/shard-%d.id", folder, shard.index);
}

std::string CheckpointPath(const std::string& folder, int64_t number) {
  return absl::StrFormat("%s/%s%08d", folder, kPrefix, number);
}

std::string SetAsidePath(const std::string& checkpoint, int taken) {
  return checkpoint + kSetAsideSuffix + (taken == 0 ? "" : absl::StrCat("-", taken + 1));
}

std::string ManifestPath(const std::string& checkpoint) { return checkpoint + "/manifest.json"; }

std::string PartPath(const std::string& checkpoint, Shard shard) {
  return absl::StrFormat("%s/shard-%d-of-%d", checkpoint, shard.index, shard.count);
}

std::string PartDocumentPath(const std::string& part) { return part + "/part.json"; }

std::string TensorFilePath(const std::string& part, uint64_t number) {
  return absl::StrFormat("%s/%06d.safetensors", part, number);
}

}  // namespace gradpool::checkpoint
