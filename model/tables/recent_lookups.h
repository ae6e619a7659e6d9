// The rows that a table's last lookups found, for the gradients that follow them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/threads/executor.h"
#include "model/tables/row_store.h"

namespace gradpool {

// Finding a row in the index costs several cache misses, and finding it in a sorted list none. It
// changes no result. Not thread-safe.
class RecentLookups {
 public:
  // The most that it takes, for a table whose rows' payloads take so much.
  static uint64_t BytesAt(uint64_t payload_bytes);

  // `rows` are those of `ids`, or kNoRow. It keeps only ids that are sorted, as a PyTorch worker's
  // are. `payload_bytes` is as above.
  void Remember(std::vector<int64_t> ids, std::vector<RowNumber> rows, uint64_t payload_bytes);
  // Call it whenever a row is erased, which gives another a new number.
  void Forget() { lookups_.clear(); }

  // As RowStore::FindAll, for sorted ids.
  std::vector<RowNumber> FindAll(std::span<const int64_t> ids, const RowStore& store,
                                 Executor& executor) const;

 private:
  struct Lookup {
    // Sets the rows of those of the sorted ids that it has. There is at least one.
    void Recall(std::span<const int64_t> wanted, std::span<RowNumber> found) const;

    std::vector<int64_t> ids;
    std::vector<RowNumber> rows;
  };

  std::vector<Lookup> lookups_;  // The newest first.
};

}  // namespace gradpool
