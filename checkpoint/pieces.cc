#include "checkpoint/pieces.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "checkpoint/layout.h"

namespace gradpool::checkpoint {
namespace {

// However a variable is cut, a piece is a run of its elements.
struct Run {
  int64_t begin;
  int64_t end;
  Shape shape;
};

// A piece of a tensor of the variable's shape or, if `rowwise`, of one with a value for each row.
Run RunOf(const std::optional<Range>& range, const Shape& whole, bool rowwise) {
  Shape shape = ShapeOf(range, whole);
  if (rowwise) shape.resize(1);
  if (!range) return {0, NumElements(shape), shape};
  const int64_t row = NumElements(shape) / shape[0];
  return {range->begin * row, range->end * row, shape};
}

absl::Status Misfit(const std::string& key) {
  return Failure(absl::StatusCode::kDataLoss, "the saved pieces of %s do not fit together",
                 Quote(key));
}

absl::StatusOr<Tensor> ReadRole(const std::string& role, const std::string& variable,
                                const Tensor& outline, const std::vector<const SavedPiece*>& saved,
                                const std::optional<Range>& wanted) {
  const std::string key = KeyOf(role, variable);
  if (!std::ranges::all_of(saved, [&](const auto* piece) { return piece->files.contains(role); })) {
    return Misfit(key);
  }
  const auto form_of = [&](const SavedPiece* piece) -> const Tensor& {
    return piece->files.at(role)->header().tensors.at(key).outline;
  };
  const Shape& whole = outline.shape();
  const Tensor& first = form_of(saved.front());
  const bool is_value = role == kValueRole;
  // The number of updates is the same in every piece.
  if (!is_value && first.rank() == 0) return saved.front()->files.at(role)->Read(key);

  const bool rowwise =
      !is_value && whole.size() > 1 && first.shape() != ShapeOf(saved.front()->range, whole);
  const auto keeps_rows = [&](const auto& range) { return !range || range->grid == whole; };
  if (rowwise && !keeps_rows(wanted)) return Misfit(key);
  const DType dtype = is_value ? outline.dtype() : first.dtype();
  const Run target = RunOf(wanted, whole, rowwise);
  std::vector<Run> runs;
  for (const SavedPiece* piece : saved) {
    const Run run = RunOf(piece->range, whole, rowwise);
    if (form_of(piece).dtype() != dtype || form_of(piece).shape() != run.shape ||
        (rowwise && !keeps_rows(piece->range)) ||
        (runs.empty() ? run.begin > target.begin : run.begin != runs.back().end)) {
      return Misfit(key);
    }
    runs.push_back(run);
  }
  if (runs.back().end < target.end) return Misfit(key);

  if (runs.front().begin == target.begin && runs.front().end == target.end) {
    GP_ASSIGN_OR_RETURN(const Tensor same, saved.front()->files.at(role)->Read(key));
    return same.Reshape(target.shape);
  }
  Tensor result = Tensor::Uninitialized(dtype, target.shape);
  for (size_t i = 0; i < runs.size(); ++i) {
    GP_ASSIGN_OR_RETURN(const Tensor piece, saved[i]->files.at(role)->Read(key));
    const int64_t begin = std::max(runs[i].begin, target.begin);
    const int64_t end = std::min(runs[i].end, target.end);
    std::memcpy(result.mutable_data() + (begin - target.begin) * SizeOf(dtype),
                piece.data() + (begin - runs[i].begin) * SizeOf(dtype),
                (end - begin) * SizeOf(dtype));
  }
  return result;
}

}  // namespace

std::map<std::string, std::optional<Range>> PiecesOf(const ModelSpec& spec, Shard shard) {
  const Placement placement(spec, shard.count);
  std::map<std::string, std::optional<Range>> pieces;
  for (const auto& [name, cut] : placement.cuts()) {
    const auto piece = std::ranges::find(cut.pieces, shard.index, &Placement::Piece::shard);
    if (piece == cut.pieces.end()) continue;
    std::optional<Range>& range = pieces[name];
    if (cut.is_split()) range = Range{cut.grid, piece->begin, piece->end};
  }
  return pieces;
}

Shape ShapeOf(const std::optional<Range>& range, const Shape& whole) {
  if (!range) return whole;
  Shape shape = range->grid;
  shape[0] = range->end - range->begin;
  return shape;
}

absl::StatusOr<NamedTensors> ReadPiece(const std::string& variable, const Tensor& outline,
                                       const std::vector<SavedPiece>& saved,
                                       const std::optional<Range>& wanted, bool with_state) {
  const Run target = RunOf(wanted, outline.shape(), /*rowwise=*/false);
  std::vector<const SavedPiece*> overlapping;
  NamedTensors tensors = {{kValueRole, Tensor()}};
  for (const SavedPiece& piece : saved) {
    const Run run = RunOf(piece.range, outline.shape(), /*rowwise=*/false);
    if (wanted && (run.end <= target.begin || run.begin >= target.end)) continue;
    overlapping.push_back(&piece);
    for (const auto& [role, file] : piece.files) {
      if (with_state) tensors.try_emplace(role);
    }
  }
  if (overlapping.empty()) return Misfit(KeyOf(kValueRole, variable));
  for (auto& [role, tensor] : tensors) {
    GP_ASSIGN_OR_RETURN(tensor, ReadRole(role, variable, outline, overlapping, wanted));
  }
  return tensors;
}

}  // namespace gradpool::checkpoint
