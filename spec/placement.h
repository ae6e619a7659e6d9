// Which shard holds what of a model.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "gradpool/spec.h"

namespace gradpool {

inline constexpr int kMaxShards = 1024;

struct Shard {
  int index = 0;
  int count = 1;

  bool operator==(const Shard&) const = default;
};

// The shard that holds a table's row. Checkpoints depend on it, so it must never change.
int ShardOfId(int64_t id, int shards);

// Cuts large variables into ranges of rows, one for each shard, and deals the others out whole.
// It depends only on the count and on what joining a model cannot change, so clients and servers
// agree on it with no word between them. Immutable.
class Placement {
 public:
  // Rows [begin, end) of a variable's grid.
  struct Piece {
    int shard;
    int64_t begin;
    int64_t end;
  };

  struct Cut {
    Shape shape;  // The variable's.
    // Its elements as they are cut: if it has too few rows to share out evenly, its first axes are
    // merged into one. For a variable that stays whole this is its shape.
    Shape grid;
    std::vector<Piece> pieces;  // In order. One piece is the whole, whatever its range says.

    bool is_split() const { return pieces.size() > 1; }
    // How many of the grid's rows make one of the variable's.
    int64_t rows_per_row() const { return is_split() ? grid.front() / shape.front() : 1; }
    Shape ShapeOf(const Piece& piece) const;

    // These take the variable, its gradient or any of its optimizer's state. What has no elements
    // of its own for each row, as the number of updates has none, is the same in every piece.
    //
    // Shares the elements. No value if `whole` has another shape than those.
    std::optional<Tensor> Take(const Tensor& whole, const Piece& piece) const;
    // The inverse, given a tensor for each piece. No value if they do not fit together.
    std::optional<Tensor> Join(const std::vector<Tensor>& taken) const;
  };

  // The spec is valid, and its variables may be outlines.
  Placement(const ModelSpec& spec, int shards);

  int shards() const { return shards_; }
  const std::map<std::string, Cut>& cuts() const { return cuts_; }

  // The model that one shard runs: outlines of its pieces, and every table, with a share of its
  // max_rows. It may be one that Validate would refuse, such as one with nothing in it.
  ModelSpec ShareOf(const ModelSpec& spec, int shard) const;

 private:
  int shards_;
  std::map<std::string, Cut> cuts_;
};

}  // namespace gradpool
