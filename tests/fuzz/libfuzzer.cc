// Makes a fuzzer of the target that GRADPOOL_FUZZ_TARGET names.
#include <algorithm>
#include <cctype>
#include <cstdint>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "tests/fuzz/targets.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace {

constexpr std::string_view kEdges[] = {
    "0", "1", "2", "3", "4", "7", "33", "256", "257", "65536", "-1", "-2", "0.5", "1e308", "1e-320",
    // Around the ends of the integers, and where products overflow them.
    "2147483647", "2147483648", "4294967295", "4294967296", "3037000500", "1099511627776",
    "2305843009213693952", "4611686018427387903", "4611686018427387904", "9223372036854775807",
    "-9223372036854775808", "18446744073709551615"};

// Where the things of each kind are in a text.
struct Tokens {
  std::vector<std::string_view> numbers;
  std::vector<std::string_view> words;
  std::vector<std::string_view> strings;
  std::vector<std::string_view> groups;  // From a bracket to its partner.
  std::vector<std::string_view> items;   // Up to a group's or a list's next.
};

// The end of the token that begins at `at`.
size_t Skip(std::string_view text, size_t at) {
  if (text[at] == '"') return std::min(text.find('"', at + 1), text.size() - 1) + 1;
  size_t end = at + 1;
  const auto is_in_word = [](unsigned char c) {
    return std::isalnum(c) || c == '_' || c == '.' || c == '-';
  };
  while (is_in_word(text[at]) && end < text.size() && is_in_word(text[end])) ++end;
  return end;
}

Tokens Tokenize(std::string_view text) {
  struct Open {
    size_t bracket;
    size_t item;
  };
  Tokens tokens;
  std::vector<Open> open = {{0, 0}};
  for (size_t at = 0, end = 0; at < text.size(); at = end) {
    end = Skip(text, at);
    const auto from = [&](size_t begin) { return text.substr(begin, end - begin); };
    const unsigned char first = text[at];
    if (first == '"') {
      tokens.strings.push_back(from(at));
    } else if (std::isdigit(first) || first == '-') {
      tokens.numbers.push_back(from(at));
    } else if (std::isalpha(first)) {
      if (end == text.size() || text[end] != ':') tokens.words.push_back(from(at));
    } else if (first == '{' || first == '[') {
      open.push_back({at, end});
    } else if ((first == '}' || first == ']') && open.size() > 1) {
      tokens.groups.push_back(from(open.back().bracket));
      open.pop_back();
    } else if (first == ',' || first == ' ' || first == '\n') {
      tokens.items.push_back(from(open.back().item));
      open.back().item = end;
    }
  }
  return tokens;
}

// Changes one token of JSON or of protobuf's text format, and mostly leaves the syntax whole. A
// change of random bytes would rarely get past the parser of that syntax.
std::string MutateToken(std::string_view text, std::minstd_rand& random) {
  const Tokens tokens = Tokenize(text);
  const auto any_of = [&](const auto& all) { return all[random() % std::size(all)]; };
  const auto* kinds = any_of(std::vector{&tokens.numbers, &tokens.numbers, &tokens.words,
                                         &tokens.strings, &tokens.groups, &tokens.items});
  if (kinds->empty()) return std::string(text);
  const std::string_view old = any_of(*kinds);
  std::string replacement(any_of(*kinds));
  if (kinds == &tokens.items) {
    replacement = random() % 2 == 0 ? "" : std::string(old) + std::string(old);
  } else if (old == "null" || (kinds == &tokens.numbers && random() % 4 != 0)) {
    replacement = any_of(kEdges);
  } else if (kinds == &tokens.groups && random() % 4 == 0) {
    replacement = {old.front(), old.back()};
  }
  return std::string(text).replace(old.data() - text.data(), old.size(), replacement);
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::minstd_rand random(seed);
  if (random() % 8 == 0) return LLVMFuzzerMutate(data, size, max_size);
  const std::string mutated = MutateToken({reinterpret_cast<const char*>(data), size}, random);
  return mutated.copy(reinterpret_cast<char*>(data), max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gradpool::fuzz::GRADPOOL_FUZZ_TARGET({reinterpret_cast<const char*>(data), size});
  return 0;
}
