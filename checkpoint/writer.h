#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "checkpoint/contents.h"
#include "checkpoint/documents.h"
#include "spec/placement.h"

namespace gradpool::checkpoint {

// Fills the empty folder `part` and syncs it. The receipt lacks the checkpoint's number.
absl::StatusOr<Receipt> WriteContents(const std::string& part, Shard shard, Contents contents);

}  // namespace gradpool::checkpoint
