#include "base/text/text.h"

#include <array>
#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/text/characters.h"

namespace gradpool {
namespace {

constexpr size_t kLongestQuote = 96;
constexpr size_t kNamesListed = 6;
constexpr char kDigits[] = "0123456789.";

bool IsContinuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

std::string WithoutSpaces(std::string_view text) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(std::string(text)), {{" ", ""}, {"\t", ""}});
}

// Zero for a word that is no unit.
absl::Duration UnitOfTime(std::string_view word) {
  constexpr std::pair<std::string_view, absl::Duration> kUnits[] = {
      {" ns ", absl::Nanoseconds(1)},
      {" us ", absl::Microseconds(1)},
      {" ms msec millisecond milliseconds ", absl::Milliseconds(1)},
      {" s sec secs second seconds ", absl::Seconds(1)},
      {" m min mins minute minutes ", absl::Minutes(1)},
      {" h hr hrs hour hours ", absl::Hours(1)},
      {" d day days ", absl::Hours(24)},
  };
  for (const auto& [words, unit] : kUnits) {
    if (words.find(" " + std::string(word) + " ") != std::string_view::npos) return unit;
  }
  return absl::ZeroDuration();
}

}  // namespace

std::string Quote(std::string_view text) {
  const std::string escaped =
      absl::StrReplaceAll(Shorten(text, kLongestQuote), {{"\"", "\\\""}, {"\\", "\\\\"}});
  return absl::StrCat("\"", Printable(escaped), "\"");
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
  while (amount >= 1024) {
    amount /= 1024;
    ++unit;
  }
  return absl::StrFormat("%.4g %s", amount, kUnits[unit]);
}

std::string FormatSeconds(absl::Duration duration) {
  const double seconds = absl::ToDoubleSeconds(duration);
  if (seconds < 0.9995) return absl::StrFormat("%.3g ms", seconds * 1000);
  return seconds < 10 ? absl::StrFormat("%.2g s", seconds) : absl::StrFormat("%.0f s", seconds);
}

absl::StatusOr<uint64_t> ParseBytes(std::string_view text) {
  const std::string compact = WithoutSpaces(text);
  const size_t digits = std::min(compact.find_first_not_of(kDigits), compact.size());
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
  std::string rest = WithoutSpaces(text);
  if (rest == "inf") return absl::InfiniteDuration();
  if (rest.find_first_not_of(kDigits) == std::string::npos) rest += 's';
  absl::Duration duration;
  while (!rest.empty()) {
    const size_t digits = std::min(rest.find_first_not_of(kDigits), rest.size());
    const size_t end = std::min(rest.find_first_of(kDigits, digits), rest.size());
    const absl::Duration unit = UnitOfTime(rest.substr(digits, end - digits));
    double amount = 0;
    if (unit == absl::ZeroDuration() || !absl::SimpleAtod(rest.substr(0, digits), &amount)) {
      return InvalidArgument("%s is not a duration; write it like 90s or 5m", Quote(text));
    }
    duration += unit * amount;
    rest.erase(0, end);
  }
  return duration;
}

}  // namespace gradpool
