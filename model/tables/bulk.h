// Rows on their way into a table.
#pragma once

#include "absl/status/status.h"
#include "gradpool/results.h"
#include "model/layout.h"
#include "model/optimizers/rule.h"

namespace gradpool {

// Whether `rows` fit the table, whose rule is null if it has no optimizer. Accepts outlines.
absl::Status CheckRows(const Layout::Entry& table, const Rule* rule, const TableRows& rows);

}  // namespace gradpool
