// A variable's pieces as they were saved, and other pieces made from them.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/documents.h"
#include "checkpoint/tensor_file.h"
#include "spec/placement.h"

namespace gradpool::checkpoint {

// What a shard holds under today's Placement, in the form of ModelEntry::pieces.
std::map<std::string, std::optional<Range>> PiecesOf(const ModelSpec& spec, Shard shard);

// The shape of a piece of a variable of the shape `whole`.
Shape ShapeOf(const std::optional<Range>& range, const Shape& whole);

struct SavedPiece {
  std::optional<Range> range;  // No value for the whole.
  // By role: "value", "exp_avg".
  std::map<std::string, std::shared_ptr<const TensorFile>> files;
};

// The tensors of the piece `wanted`, by role; without `with_state`, only its value. Reads only the
// saved pieces that overlap it, one at a time. `saved` is in the order of the shards.
absl::StatusOr<NamedTensors> ReadPiece(const std::string& variable, const Tensor& outline,
                                       const std::vector<SavedPiece>& saved,
                                       const std::optional<Range>& wanted, bool with_state);

}  // namespace gradpool::checkpoint
