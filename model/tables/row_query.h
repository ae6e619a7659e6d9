// Reading a table a page at a time, while it changes between the pages.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "gradpool/results.h"

namespace gradpool {

// As the wire's RowsWanted. The pages of one *pass* have every row that the query means and that
// does not change meanwhile. A pass of one page is the table at one moment.
struct RowQuery {
  // The ids whose FixedHash is in the `part`-th of `parts` equal ranges.
  uint64_t part = 0;
  uint64_t parts = 1;
  bool with_state = false;
  std::optional<uint64_t> since;  // Only those written after this edition.
  bool is_sorted = false;         // By id.

  // From the page before. By default a pass begins.
  uint64_t numbering = 0;
  uint64_t rest = UINT64_MAX;
  uint64_t most_bytes = UINT64_MAX;  // Roughly.
};

// As the wire's RowPage.
struct RowPage {
  TableRows rows;
  std::vector<int64_t> removed;  // On a pass's first page: as ChangeLog::RemovedSince.
  uint64_t edition = 0;
  bool is_too_old = false;  // What has changed `since` is not known, so the page is empty.
  uint64_t numbering = 0;
  uint64_t rest = 0;  // 0 once the pass is over.
};

}  // namespace gradpool
