// Text in columns, for a terminal.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"

namespace gradpool::cli {

using Lines = std::vector<std::string>;
using Row = std::vector<std::string>;

// A user's name for something, shortened and escaped if need be.
std::string Name(const std::string& name);
// "38 s", "12 min", "5 h".
std::string Span(absl::Duration span);

// `sides` has a letter for each column: l to align it left, and r to align it right.
void AddTable(const std::vector<Row>& rows, std::string_view sides, const std::string& indent,
              Lines& lines);

}  // namespace gradpool::cli
