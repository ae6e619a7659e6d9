#include "cli/parsing/environment.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/text/characters.h"
#include "cli/parsing/suggestion.h"

namespace gradpool::cli {
namespace {

constexpr char kPrefix[] = "GRADPOOL_";

std::string WithoutPrefix(const std::string& variable) {
  return variable.substr(sizeof kPrefix - 1);
}

std::string ValueOf(const std::string& variable) {
  const char* value = std::getenv(variable.c_str());
  return value == nullptr ? "" : std::string(absl::StripAsciiWhitespace(value));
}

}  // namespace

std::string VariableFor(const std::string& flag) {
  return kPrefix + absl::StrReplaceAll(absl::AsciiStrToUpper(flag), {{"-", "_"}});
}

GivenByFlag ReadVariables(const Command& command) {
  GivenByFlag given;
  for (const Flag& flag : command.flags) {
    const std::string variable = VariableFor(flag.name);
    const std::string text = ValueOf(variable);
    if (flag.is_setting && !text.empty()) given[flag.name] = {text, variable};
  }
  return given;
}

bool YieldsToRival(const Flag& flag) {
  return !flag.rival_variable.empty() && !ValueOf(flag.rival_variable).empty();
}

std::vector<std::string> FindMisspeltVariables(const std::vector<Command>& commands) {
  std::vector<std::string> known;
  for (const Command& command : commands) {
    for (const Flag& flag : command.flags) {
      if (flag.is_setting) known.push_back(WithoutPrefix(VariableFor(flag.name)));
      if (!flag.rival_variable.empty()) known.push_back(WithoutPrefix(flag.rival_variable));
    }
  }
  std::vector<std::string> warnings;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!text.starts_with(kPrefix)) continue;
    const std::string name = WithoutPrefix(text.substr(0, text.find('=')));
    if (std::ranges::find(known, name) != known.end()) continue;
    if (const auto meant = NearestWord(name, known)) {
      warnings.push_back(absl::StrFormat("the variable %s%s is ignored; did you mean %s%s?",
                                         kPrefix, Printable(name), kPrefix, *meant));
    }
  }
  return warnings;
}

}  // namespace gradpool::cli
