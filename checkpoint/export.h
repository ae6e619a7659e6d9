// A model's weights from a checkpoint: as one safetensors file, or into memory.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "model/saved.h"

namespace gradpool::checkpoint {

struct ExportRequest {
  std::string folder;  // A data folder, or one checkpoint's.
  std::string out;
  std::string model;  // May be empty if there is only one.
  // The newest checkpoint that has these is taken.
  std::optional<int64_t> number;
  std::string tag;
  bool skip_tables = false;
};

struct Exported {
  std::string checkpoint;  // Its path.
  std::string model;
  int64_t step = 0;
  size_t tensors = 0;
  uint64_t bytes = 0;
};

// Each variable is written whole, as the spec's `exports` say, each extra under its name, and a
// table as "NAME.ids" and "NAME.values". It needs the memory of the largest variable. `out` is
// replaced at once, or on a failure not at all.
absl::StatusOr<Exported> Export(const ExportRequest& request);

struct Weights {
  std::string checkpoint;  // Differs between any two.
  SavedModel model;  // Whole, and with no state but its tables'. Of the job it has the extras.
};

// As Export, with no `out`. No value if the checkpoint is the one that is `known`.
absl::StatusOr<std::optional<Weights>> ReadWeights(const ExportRequest& request,
                                                   const std::string& known);

}  // namespace gradpool::checkpoint
