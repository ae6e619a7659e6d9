#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace gradpool {

// A user's text, fit for a message or a terminal: in quotes, shortened if long, and with control
// characters and invalid UTF-8 escaped.
std::string Quote(std::string_view text);

// The first few names, quoted: `"a", "b" and 3 more`. "none" if there are none.
std::string QuoteList(const std::vector<std::string>& names);

// QuoteList of a map's keys.
template <typename Map>
std::string QuoteKeys(const Map& map) {
  std::vector<std::string> names;
  names.reserve(map.size());
  for (const auto& entry : map) names.push_back(entry.first);
  return QuoteList(names);
}

bool IsUtf8(std::string_view text);

// At most `limit` bytes of `text` and then "...", cut between characters.
std::string Shorten(std::string_view text, size_t limit);

// "512 B", "1.5 MiB".
std::string FormatBytes(uint64_t bytes);

// "250 ms", "38 s".
std::string FormatSeconds(absl::Duration duration);

// Reads "1048576", "512MiB", "1.5 GB" or "8g". A lone letter is a power of 1024.
absl::StatusOr<uint64_t> ParseBytes(std::string_view text);

// Reads "90s", "5m", "1h30m" or a bare number of seconds.
absl::StatusOr<absl::Duration> ParseDuration(std::string_view text);

}  // namespace gradpool
