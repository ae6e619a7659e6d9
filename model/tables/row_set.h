// A set of row numbers.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "model/tables/row_index.h"

namespace gradpool {

// A bit for each row. Unlike std::vector<bool>, it skips absent rows 64 at a time.
class RowSet {
 public:
  // The rows below `count`.
  static RowSet All(size_t count) {
    RowSet all;
    all.words_.assign(count / 64, UINT64_MAX);
    all.words_.push_back(BitOf(count) - 1);
    return all;
  }

  size_t byte_size() const { return words_.size() * sizeof(uint64_t); }
  size_t Count() const {
    size_t count = 0;
    for (const uint64_t word : words_) count += std::popcount(word);
    return count;
  }

  bool Has(RowNumber row) const {
    return row / 64 < words_.size() && (words_[row / 64] & BitOf(row)) != 0;
  }
  // The lowest member. Requires that there is one, and none below `from`.
  RowNumber Lowest(RowNumber from) const {
    size_t word = from / 64;
    while (words_[word] == 0) ++word;
    return word * 64 + std::countr_zero(words_[word]);
  }

  void Insert(RowNumber row) {
    if (row / 64 >= words_.size()) words_.resize(row / 64 + 1);
    words_[row / 64] |= BitOf(row);
  }
  void Erase(RowNumber row) {
    if (Has(row)) words_[row / 64] &= ~BitOf(row);
  }
  // For a store that has erased `row`, and moved its `last` row there.
  void NoteErasure(RowNumber row, RowNumber last) {
    Has(last) ? Insert(row) : Erase(row);
    Erase(last);
  }
  void Intersect(const RowSet& other) {
    words_.resize(std::min(words_.size(), other.words_.size()));
    for (size_t i = 0; i < words_.size(); ++i) words_[i] &= other.words_[i];
  }

 private:
  static uint64_t BitOf(size_t row) { return uint64_t{1} << (row % 64); }

  std::vector<uint64_t> words_;
};

}  // namespace gradpool
