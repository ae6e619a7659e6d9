// A weighted sum of sparse rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "base/threads/executor.h"
#include "gradpool/tensor.h"
#include "tensor/kernels.h"

namespace gradpool {

// Checks that slices have int64 indices of rank 1, and a row of values for each. Accepts outlines.
absl::Status CheckRowPerIndex(const IndexedSlices& slices);

// Checks that int64 `indices` are at least 0, and below `rows` unless that is kUnknownDim.
absl::Status CheckIndices(const Tensor& indices, int64_t rows);

// Any int64 is an index. The work is proportional to the rows added, whatever their indices, and
// the bits of the result depend only on the terms and their order. Not thread-safe.
class RowSum {
 public:
  struct Rows {
    Tensor indices;               // Sorted and unique.
    Tensor values;                // In the wide type.
    std::vector<int64_t> counts;  // How many terms named each row.
  };

  // Records a term, which passes CheckRowPerIndex. All terms have one shape of row and one wide
  // type. Values that are `lent` stay until the sum is finished, and so are not copied.
  void Add(IndexedSlices slices, double scale, bool lent = false);
  // Makes the first term what an earlier Finish returned, and keeps its memory.
  void StartFrom(Rows sum);
  bool empty() const { return terms_.empty(); }

  // Lets go of the memory that the terms came in, by copying them or, once they have piled up, by
  // adding them together.
  void Settle(Executor& executor);
  size_t byte_size() const { return bytes_; }

  // The sum, whose tensors are exclusive. Requires a term, and leaves none.
  Rows Finish(Executor& executor);

 private:
  friend class SortedRows;

  struct Term {
    Rows rows;  // As they came, and with no counts, unless they are a sum of earlier terms.
    double scale;
    bool lent = false;
  };

  std::vector<Term> terms_;
  size_t settled_terms_ = 0;
  size_t bytes_ = 0;
  size_t merged_bytes_ = 0;  // Of the first term, if it is a sum.
};

// A RowSum whose rows are known, and are added up only as they are read. Immutable.
class SortedRows {
 public:
  // Takes the terms from `sum`, which has some.
  explicit SortedRows(RowSum& sum);

  // Sorted and unique.
  const Tensor& indices() const { return indices_; }
  // The elements in a row.
  size_t row_size() const { return row_size_; }
  // The only term, if its rows came sorted and unique, and so are the sum as they lie.
  std::optional<kernels::Term> LoneTerm() const;

  // Sets `out` to rows [begin, end) of the sum, in the wide type. Unless `counts` is null, it gets
  // how many terms named each.
  void Read(size_t begin, size_t end, std::byte* out, int64_t* counts = nullptr) const;

 private:
  // One row of one term.
  struct Mention {
    int64_t index;
    uint64_t term : 24;
    uint64_t row : 40;
  };

  // A term, as the loops over rows need it.
  struct Source : kernels::Term {
    size_t row_bytes;
  };

  const std::byte* ValuesOf(Mention mention) const {
    return sources_[mention.term].values + size_t{mention.row} * sources_[mention.term].row_bytes;
  }
  // Sets `out` to the sum of the mentioned rows, and returns how many terms they are from.
  template <typename T>
  int64_t AddUp(std::span<const Mention> mentions, std::span<T> out, std::vector<T>& scratch) const;

  std::vector<RowSum::Term> terms_;
  std::vector<Source> sources_;
  size_t row_size_ = 1;
  // A lone term needs neither of these.
  std::vector<Mention> mentions_;  // By index, and then in the order in which they came.
  std::vector<size_t> starts_;     // Of each row's mentions, and then their end.
  Tensor indices_;
};

}  // namespace gradpool
