#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "checkpoint/contents.h"
#include "checkpoint/documents.h"
#include "checkpoint/layers.h"
#include "spec/placement.h"

namespace gradpool::checkpoint {

// Fills the empty folder `part` and syncs it. The receipt lacks the checkpoint's number. The tables
// build on those in `on_disk`, which on success has the new ones instead.
absl::StatusOr<Receipt> WriteContents(const std::string& part, Shard shard, Contents contents,
                                      TablesOnDisk& on_disk);

}  // namespace gradpool::checkpoint
