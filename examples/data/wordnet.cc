#include "examples/data/wordnet.h"

#include <cctype>
#include <charconv>
#include <fstream>
#include <optional>

#include "absl/strings/ascii.h"
#include "base/status.h"

namespace gradpool::examples {
namespace {

constexpr size_t kHoldOutEvery = 10;

// Reads "00001740 03 n 01 entity ... | that which is perceived", where 03 is the label.
std::optional<Gloss> ParseLine(std::string_view line) {
  const size_t label = line.find(' ');
  const size_t text = line.find('|');
  if (label == std::string_view::npos || text == std::string_view::npos) return std::nullopt;
  Gloss gloss{.words = Tokenize(line.substr(text)), .label = -1};
  std::from_chars(line.data() + label + 1, line.data() + line.size(), gloss.label);
  if (gloss.label < 0 || gloss.label >= WordNet::kClasses || gloss.words.empty()) {
    return std::nullopt;
  }
  gloss.text = line.substr(text + 1);
  absl::StripAsciiWhitespace(&gloss.text);
  return gloss;
}

absl::Status ReadFile(const std::string& path, WordNet& data) {
  std::ifstream file(path);
  if (!file) {
    return Failure(absl::StatusCode::kNotFound,
                   "cannot open %s; on Debian or Ubuntu, run: apt-get install wordnet-base", path);
  }
  std::string line;
  for (int number = 1; std::getline(file, line); ++number) {
    if (line.starts_with(' ')) continue;  // The licence.
    std::optional<Gloss> gloss = ParseLine(line);
    if (!gloss) {
      return Failure(absl::StatusCode::kDataLoss,
                     "line %d of %s has no label or no gloss; reinstall wordnet-base", number,
                     path);
    }
    const bool held_out = (data.train.size() + data.test.size() + 1) % kHoldOutEvery == 0;
    (held_out ? data.test : data.train).push_back(*std::move(gloss));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<WordNet> WordNet::Load(const std::string& directory) {
  WordNet data;
  for (const char* part : {"noun", "verb", "adj", "adv"}) {
    GP_RETURN_IF_ERROR(ReadFile(directory + "/data." + part, data));
  }
  return data;
}

std::vector<std::string> Tokenize(std::string_view text) {
  std::vector<std::string> words;
  bool in_word = false;
  for (const unsigned char c : text) {
    const bool is_part = std::isalnum(c) != 0;
    if (is_part && !in_word) words.emplace_back();
    if (is_part) words.back().push_back(static_cast<char>(std::tolower(c)));
    in_word = is_part;
  }
  return words;
}

}  // namespace gradpool::examples
