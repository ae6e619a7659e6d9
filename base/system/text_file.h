#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace gradpool {

// The text of a small UTF-8 file that a person may have saved: with no byte-order mark, with "\n"
// between its lines, and with no white space at its end. An error names the path, and shows
// nothing of what the file holds.
absl::StatusOr<std::string> ReadTextFile(const std::string& path);

}  // namespace gradpool
