// Rows on their way into a table.
#pragma once

#include "absl/status/statusor.h"
#include "gradpool/results.h"
#include "model/layout.h"
#include "model/optimizers/rule.h"
#include "spec/placement.h"

namespace gradpool {

// Whether `rows` fit the table, whose rule is null if it has no optimizer. Accepts outlines.
absl::Status CheckRows(const Layout::Entry& table, const Rule* rule, const TableRows& rows);

// Those of the rows and sightings that ShardOfId gives to `shard`. InvalidArgument unless each
// tensor has a row for each id.
absl::StatusOr<TableRows> ShareOfRows(const TableRows& rows, Shard shard);

}  // namespace gradpool
