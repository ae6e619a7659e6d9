// The glosses of Princeton's WordNet 3.0, from Debian's package wordnet-base, as a text
// classification task: tell from a definition which of the lexicographers' 45 files it is in
// (noun.animal, verb.motion, ...).
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace gradpool::examples {

struct Gloss {
  std::vector<std::string> words;  // Never empty. The examples of use are included.
  int32_t label = 0;
  std::string text;  // As it is written.
};

struct WordNet {
  static constexpr int64_t kClasses = 45;
  static constexpr char kDirectory[] = "/usr/share/wordnet";

  // NotFound, saying what to install, if a file is missing. DataLoss if one is damaged.
  static absl::StatusOr<WordNet> Load(const std::string& directory = kDirectory);

  // In the order of the files, so shuffle them. Every tenth gloss is held out as a test.
  std::vector<Gloss> train;
  std::vector<Gloss> test;
};

// The runs of letters and digits in `text`, in lower case.
std::vector<std::string> Tokenize(std::string_view text);

}  // namespace gradpool::examples
