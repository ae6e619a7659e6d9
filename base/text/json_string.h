#pragma once

#include <string>
#include <string_view>

namespace gradpool {

// `text` as a JSON string, with its quotes. It is all printable ASCII, and so safe on a terminal.
// A byte that is not UTF-8 becomes U+FFFD.
std::string JsonString(std::string_view text);

}  // namespace gradpool
