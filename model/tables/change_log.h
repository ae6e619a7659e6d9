// Which rows of a table have been written or removed since some moment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "model/tables/row_store.h"

namespace gradpool {

// Each call that may change the table begins an *edition*, so a primary and its standby count
// alike. A row's marks have the edition that last wrote it. The log has the latest edition of each
// run of rows, and so finds the written ones without visiting the rest.
//
// It remembers about as many removals as a quarter of the rows. A follower that has missed more
// might as well read the table.
class ChangeLog {
 public:
  uint64_t edition() const { return edition_; }
  uint64_t byte_size() const;

  void BeginEdition() { ++edition_; }
  // For a new table that takes over from another's edition, and knows nothing of earlier ones.
  void StartAt(uint64_t edition) { edition_ = floor_ = edition; }

  // For a row that this edition writes, or moves to this number.
  void Note(RowNumber row) {
    if (row / kRowsInRun >= runs_.size()) Resize(row + size_t{1});
    runs_[row / kRowsInRun] = stretches_[row / kRowsInStretch] = static_cast<uint32_t>(edition_);
  }
  // `rows` are left.
  void NoteRemoval(int64_t id, size_t rows);

  // The methods below require this of `since`.
  bool Knows(uint64_t since) const;
  // Some may come more than once, or have a row again.
  std::vector<int64_t> RemovedSince(uint64_t since) const;
  // Appends the rows under `below` that have been written, the highest first, until `found` has
  // `most`. Returns the `below` with which to go on, or 0.
  size_t FindWritten(uint64_t since, const RowStore& store, size_t below, size_t most,
                     std::vector<RowNumber>& found) const;

 private:
  static constexpr size_t kRowsInRun = 16;
  static constexpr size_t kRowsInStretch = 4096;
  // So many are part of a table's fixed cost.
  static constexpr size_t kFewestRemovalsKept = 1024;

  struct Removal {
    uint64_t edition;
    int64_t id;
  };

  void Resize(size_t rows);

  uint64_t edition_ = 0;
  uint64_t floor_ = 0;  // It knows all that has happened since this edition.
  // Like the rows' marks, these have an edition's low bits.
  std::vector<uint32_t> runs_, stretches_;
  std::deque<Removal> removals_;
};

}  // namespace gradpool
