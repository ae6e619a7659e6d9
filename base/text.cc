#include "base/text.h"

#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"

namespace gradpool {
namespace {

constexpr size_t kLongestQuote = 96;
constexpr size_t kNamesListed = 6;

bool IsContinuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

struct Character {
  char32_t code = 0;
  size_t bytes = 0;  // 0 if the text does not begin with valid UTF-8.
};

Character FirstCharacter(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text.front());
  if (lead < 0x80) return {lead, 1};
  if (lead < 0xC0 || lead > 0xF4) return {};
  const size_t bytes = lead >= 0xF0 ? 4 : (lead >= 0xE0 ? 3 : 2);
  if (text.size() < bytes) return {};
  char32_t code = lead & (0x7F >> bytes);
  for (size_t i = 1; i < bytes; ++i) {
    if (!IsContinuation(text[i])) return {};
    code = (code << 6) | (text[i] & 0x3F);
  }
  constexpr std::array<char32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  if (code < kSmallest[bytes] || code > 0x10FFFF || surrogate) return {};
  return {code, bytes};
}

std::string WithoutSpaces(std::string_view text) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(std::string(text)), {{" ", ""}, {"\t", ""}});
}

}  // namespace

std::string Quote(std::string_view text) {
  const std::string shortened = Shorten(text, kLongestQuote);
  std::string quoted = "\"";
  for (std::string_view rest = shortened; !rest.empty();) {
    const auto [code, bytes] = FirstCharacter(rest);
    if (bytes == 0 || code < 0x20 || (code >= 0x7F && code < 0xA0)) {
      absl::StrAppendFormat(&quoted, "\\x%02x", static_cast<uint8_t>(rest.front()));
      rest.remove_prefix(1);
      continue;
    }
    if (code == '"' || code == '\\') quoted += '\\';
    quoted += rest.substr(0, bytes);
    rest.remove_prefix(bytes);
  }
  return quoted + '"';
}

std::string QuoteList(const std::vector<std::string>& names) {
  if (names.empty()) return "none";
  std::string list;
  for (size_t i = 0; i < std::min(names.size(), kNamesListed); ++i) {
    absl::StrAppend(&list, i > 0 ? ", " : "", Quote(names[i]));
  }
  if (names.size() > kNamesListed) {
    absl::StrAppend(&list, " and ", names.size() - kNamesListed, " more");
  }
  return list;
}

bool IsUtf8(std::string_view text) {
  while (!text.empty()) {
    const size_t bytes = FirstCharacter(text).bytes;
    if (bytes == 0) return false;
    text.remove_prefix(bytes);
  }
  return true;
}

std::string Shorten(std::string_view text, size_t limit) {
  if (text.size() <= limit) return std::string(text);
  while (limit > 0 && IsContinuation(text[limit])) --limit;
  return std::string(text.substr(0, limit)) + "...";
}

std::string FormatBytes(uint64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto amount = static_cast<double>(bytes);
  size_t unit = 0;
  for (; amount >= 1024; amount /= 1024) ++unit;
  return absl::StrFormat("%.4g %s", amount, kUnits[unit]);
}

std::string FormatSeconds(absl::Duration duration) {
  const double seconds = absl::ToDoubleSeconds(duration);
  if (seconds < 0.9995) return absl::StrFormat("%.3g ms", seconds * 1000);
  return seconds < 10 ? absl::StrFormat("%.2g s", seconds) : absl::StrFormat("%.0f s", seconds);
}

absl::StatusOr<uint64_t> ParseBytes(std::string_view text) {
  const std::string compact = WithoutSpaces(text);
  const size_t digits = std::min(compact.find_first_not_of("0123456789."), compact.size());
  const std::string unit = compact.substr(digits);
  double factor = unit.empty() || unit == "b" ? 1 : 0;
  double power = 0;
  for (const std::string letter : {"k", "m", "g", "t", "p"}) {
    ++power;
    if (unit == letter || unit == letter + "i" || unit == letter + "ib") {
      factor = std::pow(1024, power);
    }
    if (unit == letter + "b") factor = std::pow(1000, power);
  }
  double amount = 0;
  if (factor == 0 || !absl::SimpleAtod(compact.substr(0, digits), &amount) ||
      amount * factor >= 0x1p63) {
    return InvalidArgument("%s is not a size; write it like 512MiB or 8g", Quote(text));
  }
  return static_cast<uint64_t>(amount * factor);
}

absl::StatusOr<absl::Duration> ParseDuration(std::string_view text) {
  const std::string compact = WithoutSpaces(text);
  absl::Duration duration;
  const bool parsed = absl::ParseDuration(compact, &duration) ||
                      (!compact.empty() && absl::ascii_isdigit(compact.back()) &&
                       compact.find_first_not_of("0123456789.") == std::string::npos &&
                       absl::ParseDuration(compact + "s", &duration));
  if (!parsed || duration < absl::ZeroDuration()) {
    return InvalidArgument("%s is not a duration; write it like 90s or 5m", Quote(text));
  }
  return duration;
}

}  // namespace gradpool
