#include "cli/display/table.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "base/text/characters.h"
#include "base/text/text.h"

namespace gradpool::cli {
namespace {

constexpr size_t kLongestName = 96;

}  // namespace

std::string Name(const std::string& name) { return PlainOrQuoted(Shorten(name, kLongestName)); }

std::string Span(absl::Duration span) {
  if (span < absl::Minutes(2)) return FormatSeconds(absl::Trunc(span, absl::Microseconds(1)));
  return span < absl::Hours(2) ? absl::StrFormat("%d min", absl::ToInt64Minutes(span))
                               : absl::StrFormat("%d h", absl::ToInt64Hours(span));
}

void AddTable(const std::vector<Row>& rows, std::string_view sides, const std::string& indent,
              Lines& lines) {
  std::vector<size_t> widths(sides.size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], Columns(row[i]));
  }
  for (const Row& row : rows) {
    std::string& line = lines.emplace_back(indent);
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - Columns(row[i]), ' ');
      line += (sides[i] == 'l' ? row[i] + padding : padding + row[i]) + "  ";
    }
    absl::StripTrailingAsciiWhitespace(&line);
  }
}

}  // namespace gradpool::cli
