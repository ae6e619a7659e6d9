#include "checkpoint/survey.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "checkpoint/file.h"
#include "checkpoint/layout.h"
#include "checkpoint/reader.h"

namespace gradpool::checkpoint {
namespace {

absl::Status ReadManifest(Surveyed& checkpoint) {
  GP_ASSIGN_OR_RETURN(const std::optional<std::string> text, ReadManifestText(checkpoint.path));
  if (!text) return absl::OkStatus();
  GP_ASSIGN_OR_RETURN(checkpoint.manifest, ParseManifest(*text, ManifestPath(checkpoint.path)));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Surveyed>> Survey(const std::string& path) {
  GP_ASSIGN_OR_RETURN(const std::vector<Found> folders, FindCheckpoints(path));
  std::vector<Surveyed> all;
  all.reserve(folders.size());
  for (const Found& found : folders) all.push_back({found.path, found.number, found.set_aside});
  if (all.empty() && Exists(ManifestPath(path)).value_or(false)) all.push_back({path});
  for (Surveyed& checkpoint : all) {
    if (absl::Status status = ReadManifest(checkpoint); !status.ok()) {
      checkpoint.problems.push_back(std::move(status));
    }
  }
  return all;
}

void Verify(Surveyed& checkpoint, const std::vector<Surveyed>& all) {
  if (!checkpoint.manifest) return;
  const Reader reader(checkpoint.path, *checkpoint.manifest);
  for (int shard = 0; shard < reader.shards(); ++shard) {
    const auto has_part = [&](const Surveyed& one) {
      return Exists(PartPath(one.path, {shard, reader.shards()})).value_or(true);
    };
    if (std::ranges::none_of(all, has_part)) continue;
    if (has_part(checkpoint)) checkpoint.shards.push_back(shard);
    const absl::StatusOr<uint64_t> bytes = reader.Verify(shard);
    if (!bytes.ok()) checkpoint.problems.push_back(bytes.status());
    checkpoint.bytes += bytes.value_or(0);
  }
  if (checkpoint.shards.empty() && checkpoint.problems.empty()) {
    checkpoint.problems.push_back(Damaged(checkpoint.path, "it has no shard's part"));
  }
  if (!Exists(ManifestPath(checkpoint.path)).value_or(true)) {
    checkpoint = {checkpoint.path, checkpoint.number, checkpoint.set_aside};
  }
}

}  // namespace gradpool::checkpoint
