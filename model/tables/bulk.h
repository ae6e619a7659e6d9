// Rows of a table, outside of any table.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "gradpool/results.h"
#include "model/layout.h"
#include "model/optimizers/rule.h"

namespace gradpool {

// Whether `rows` fit the table, whose rule is null if it has no optimizer. Accepts outlines.
absl::Status CheckRows(const Layout::Entry& table, const Rule* rule, const TableRows& rows);

// The rows and sightings of the ids that are `kept`. InvalidArgument unless each tensor has a row
// for each id.
absl::StatusOr<TableRows> FilterRows(const TableRows& rows, absl::FunctionRef<bool(int64_t)> kept);

}  // namespace gradpool
