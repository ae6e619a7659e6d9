// UTF-8 text as a terminal sees it.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace gradpool {

struct Character {
  char32_t code = 0;
  size_t bytes = 0;  // 0 if the text does not begin with valid UTF-8.
};

// `text` must not be empty.
Character FirstCharacter(std::string_view text);

// `text` on one line, with whatever could steer a terminal or reorder the text around it escaped:
// `\x1b` for a control character or an invalid byte, and `\u202e` for the rest.
std::string Printable(std::string_view text);

// `name` itself if it is printable and does not begin with a quote, and otherwise quoted and
// escaped. Different names stay different.
std::string PlainOrQuoted(std::string_view name);

// How many columns printable text takes.
size_t Columns(std::string_view text);

// As much of the start of printable text as fits in `columns`.
std::string_view FirstColumns(std::string_view text, size_t columns);

}  // namespace gradpool
