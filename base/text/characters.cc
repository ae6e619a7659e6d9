#include "base/text/characters.h"

#include <algorithm>
#include <array>
#include <clocale>
#include <cstdint>
#include <cwchar>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace gradpool {
namespace {

bool IsControl(char32_t code) { return code < 0x20 || (code >= 0x7F && code < 0xA0); }

// Marks of direction, separators of lines, and spaces of no width. The joiners are left out,
// because words in several scripts need them.
bool IsInvisible(char32_t code) {
  return code == 0x061C || code == 0x200B || code == 0x200E || code == 0x200F ||
         (code >= 0x2028 && code <= 0x202E) || (code >= 0x2060 && code <= 0x206F) || code == 0xFEFF;
}

size_t ColumnsOf(char32_t code) {
  if (code < 0x80) return 1;
  // The process's own locale may know only ASCII, and is not ours to change.
  static const locale_t kUtf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t before = uselocale(kUtf8);
  const int columns = wcwidth(static_cast<wchar_t>(code));
  uselocale(before);
  return columns < 0 ? 1 : columns;
}

}  // namespace

Character FirstCharacter(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text.front());
  if (lead < 0x80) return {lead, 1};
  if (lead < 0xC0 || lead > 0xF4) return {};
  const size_t bytes = lead >= 0xF0 ? 4 : (lead >= 0xE0 ? 3 : 2);
  if (text.size() < bytes) return {};
  char32_t code = lead & (0x7F >> bytes);
  for (size_t i = 1; i < bytes; ++i) {
    if ((text[i] & 0xC0) != 0x80) return {};
    code = (code << 6) | (text[i] & 0x3F);
  }
  constexpr std::array<char32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  if (code < kSmallest[bytes] || code > 0x10FFFF || surrogate) return {};
  return {code, bytes};
}

std::string Printable(std::string_view text) {
  std::string printable;
  while (!text.empty()) {
    auto [code, bytes] = FirstCharacter(text);
    if (bytes == 0 || IsControl(code)) {
      absl::StrAppendFormat(&printable, "\\x%02x", static_cast<uint8_t>(text.front()));
      bytes = 1;
    } else if (IsInvisible(code)) {
      absl::StrAppendFormat(&printable, "\\u%04x", static_cast<uint32_t>(code));
    } else {
      printable += text.substr(0, bytes);
    }
    text.remove_prefix(bytes);
  }
  return printable;
}

std::string PlainOrQuoted(std::string_view name) {
  if (!name.starts_with('"') && Printable(name) == name) return std::string(name);
  return '"' + Printable(absl::StrReplaceAll(std::string(name), {{"\"", "\\\""}, {"\\", "\\\\"}})) +
         '"';
}

size_t Columns(std::string_view text) {
  size_t columns = 0;
  while (!text.empty()) {
    const auto [code, bytes] = FirstCharacter(text);
    columns += ColumnsOf(code);
    text.remove_prefix(std::max<size_t>(bytes, 1));
  }
  return columns;
}

std::string_view FirstColumns(std::string_view text, size_t columns) {
  size_t end = 0;
  for (size_t used = 0; end < text.size();) {
    const auto [code, bytes] = FirstCharacter(text.substr(end));
    used += ColumnsOf(code);
    if (used > columns) break;
    end += std::max<size_t>(bytes, 1);
  }
  return text.substr(0, end);
}

}  // namespace gradpool
