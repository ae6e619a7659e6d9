// Finds the rows that have gone unused for longest.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "model/tables/row_index.h"

namespace gradpool {

// When a row was last used. Ids break ties, so that where rows lie never decides which is evicted.
struct LastUse {
  // `when` may wrap around.
  bool operator<(const LastUse& other) const {
    return when != other.when ? static_cast<int64_t>(when - other.when) < 0 : id < other.id;
  }

  uint64_t when = 0;
  int64_t id = 0;
};

// A tree over the row numbers. Each node has a *bound*: no row below it was last used earlier.
//
// Using a row leaves every bound true, so the index need not hear of it, and a use costs nothing
// here. Bounds that have fallen behind are brought up to date when a search comes upon them.
class AgeIndex {
 public:
  using LastUseOf = absl::FunctionRef<LastUse(RowNumber)>;

  uint64_t byte_size() const;

  // For a row that is new, has moved to this number, or has been given an earlier use. New rows
  // come in the order of their numbers.
  void Note(RowNumber row, LastUse use);
  // For a store that has shrunk to so many rows.
  void Truncate(size_t rows);

  // The ids of the oldest rows, which the caller must then erase: up to `count`, and none that was
  // used after `limit`. They may be fewer than there are, but not none if there are any.
  std::vector<int64_t> TakeOldest(size_t count, std::optional<LastUse> limit, size_t rows,
                                  LastUseOf use_of);

 private:
  static constexpr size_t kFanOut = 16;
  static constexpr size_t kLevels = 8;  // The last has one node, above 2^32 rows.
  using Nodes = std::array<std::vector<size_t>, kLevels>;

  // At each level, up to `width` nodes with the lowest bounds. Lowers `fence` so that they have all
  // the rows up to it, and returns whether any was left out for the width's sake.
  bool Descend(size_t width, std::optional<LastUse>& fence, Nodes& nodes) const;
  void TightenAboveLeaves(const Nodes& nodes);

  std::array<std::vector<LastUse>, kLevels> bounds_;  // The leaves' first.
};

}  // namespace gradpool
