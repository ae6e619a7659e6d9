#include "cli/parsing/suggestion.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace gradpool::cli {
namespace {

constexpr size_t kLongestWord = 64;
constexpr size_t kShortestPart = 3;

std::string Letters(const std::string& word) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(word.substr(0, kLongestWord)),
                             {{"-", ""}, {"_", ""}, {" ", ""}});
}

// A slip adds, drops or changes a letter, or swaps two neighbours.
size_t CountSlips(const std::string& a, const std::string& b) {
  std::vector<std::vector<size_t>> slips(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      size_t& here = slips[i][j] = i + j;
      if (i == 0 || j == 0) continue;
      here = std::min({slips[i - 1][j] + 1, slips[i][j - 1] + 1,
                       slips[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        here = std::min(here, slips[i - 2][j - 2] + 1);
      }
    }
  }
  return slips[a.size()][b.size()];
}

}  // namespace

std::optional<std::string> NearestWord(const std::string& word,
                                       const std::vector<std::string>& known) {
  const std::string letters = Letters(word);
  std::optional<std::string> nearest;
  size_t fewest = letters.size() < 6 ? 2 : 3;
  for (const std::string& candidate : known) {
    if (const size_t slips = CountSlips(letters, Letters(candidate)); slips < fewest) {
      fewest = slips;
      nearest = candidate;
    }
  }
  return nearest;
}

std::string Suggest(const std::string& word, const std::vector<std::string>& known) {
  const std::string letters = Letters(word);
  std::vector<std::string> meant;
  for (const std::string& candidate : known) {
    if (letters.size() >= kShortestPart && absl::StrContains(Letters(candidate), letters))
      meant.push_back(candidate);
  }
  // A word that is part of several is no slip for the shortest.
  const std::optional<std::string> nearest = NearestWord(word, known);
  if (nearest && (std::ranges::count(meant, *nearest) == 0 || Letters(*nearest) == letters))
    meant = {*nearest};
  return meant.empty() ? "" : "; did you mean " + absl::StrJoin(meant, " or ") + "?";
}

}  // namespace gradpool::cli
