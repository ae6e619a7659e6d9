// What a misspelt word may have been meant as.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace gradpool::cli {

// The known word that `word` differs from by a slip or two, or by case and dashes alone.
std::optional<std::string> NearestWord(const std::string& word,
                                       const std::vector<std::string>& known);

// "; did you mean X?", or nothing. It also offers the words of which `word` is a part.
std::string Suggest(const std::string& word, const std::vector<std::string>& known);

}  // namespace gradpool::cli
