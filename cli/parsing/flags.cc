#include "cli/parsing/flags.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text/text.h"
#include "cli/parsing/suggestion.h"

namespace gradpool::cli {
namespace {

std::string Word(const std::string& text) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
}

template <typename Count>
Flag AnyCountFlag(std::string name, Count& value, Count least, Count most, std::string help) {
  const auto read = [&value, least, most](const std::string& text) {
    if (absl::SimpleAtoi(absl::StrReplaceAll(text, {{"_", ""}}), &value) && value >= least &&
        value <= most) {
      return absl::OkStatus();
    }
    return most == std::numeric_limits<Count>::max()
               ? InvalidArgument("%s is not a whole number of at least %d", Quote(text), least)
               : InvalidArgument("%s is not a whole number from %d to %d", Quote(text), least,
                                 most);
  };
  absl::StrAppendFormat(&help, " (default: %d)", value);
  return {std::move(name), "N", std::move(help), read};
}

}  // namespace

Flag TextFlag(std::string name, std::string value_name, std::string& value, std::string help) {
  const auto read = [&value](const std::string& text) {
    value = text;
    return absl::OkStatus();
  };
  return {std::move(name), std::move(value_name), std::move(help), read};
}

Flag FileFlag(std::string name, std::string& value, std::string help) {
  Flag flag = TextFlag(std::move(name), "FILE", value, std::move(help));
  flag.kind = Flag::Kind::kFile;
  return flag;
}

Flag FolderFlag(std::string name, std::string& value, std::string help) {
  Flag flag = TextFlag(std::move(name), "DIR", value, std::move(help));
  flag.kind = Flag::Kind::kFolder;
  return flag;
}

Flag Switch(std::string name, bool& value, std::string help) {
  const auto read = [&value](const std::string& text) {
    const std::string word = Word(text);
    value = word == "on";
    if (word == "on" || word == "off" || absl::SimpleAtob(word, &value)) return absl::OkStatus();
    return InvalidArgument("%s is neither true nor false", Quote(text));
  };
  return {std::move(name), "", std::move(help), read, Flag::Kind::kSwitch};
}

Flag Opposite(std::string name, bool& value, std::string help) {
  Flag flag = Switch(std::move(name), value, std::move(help));
  flag.read = [&value, read = flag.read](const std::string& text) {
    GP_RETURN_IF_ERROR(read(text));
    value = !value;
    return absl::OkStatus();
  };
  return flag;
}

Flag SizeFlag(std::string name, std::optional<uint64_t>& value, std::string help) {
  const auto read = [&value](const std::string& text) -> absl::Status {
    GP_ASSIGN_OR_RETURN(value, ParseBytes(text));
    return absl::OkStatus();
  };
  return {std::move(name), "SIZE", std::move(help), read};
}

Flag ListFlag(std::string name, std::string value_name, std::vector<std::string>& value,
              std::string help) {
  const auto read = [&value](const std::string& text) {
    value = absl::StrSplit(text, absl::ByAnyChar(", \t\r\n"), absl::SkipEmpty());
    return absl::OkStatus();
  };
  return {std::move(name), std::move(value_name), std::move(help), read, Flag::Kind::kList};
}

Flag CountFlag(std::string name, int64_t& value, int64_t least, std::string help) {
  return AnyCountFlag(std::move(name), value, least, std::numeric_limits<int64_t>::max(),
                      std::move(help));
}

Flag CountFlag(std::string name, int& value, int least, int most, std::string help) {
  return AnyCountFlag(std::move(name), value, least, most, std::move(help));
}

Flag CountFlag(std::string name, std::optional<int64_t>& value, std::string help) {
  const auto read = [&value](const std::string& text) {
    return CountFlag("", value.emplace(), 0, "").read(text);
  };
  return {std::move(name), "N", std::move(help), read};
}

Flag DurationFlag(std::string name, absl::Duration& value, std::string help) {
  const auto read = [&value](const std::string& text) -> absl::Status {
    GP_ASSIGN_OR_RETURN(value, ParseDuration(Word(text) == "never" ? "inf" : text));
    if (value > absl::ZeroDuration()) return absl::OkStatus();
    return InvalidArgument("%s is no time at all; write a duration like 90s, or never",
                           Quote(text));
  };
  absl::StrAppendFormat(&help, " (default: %s)", absl::FormatDuration(value));
  return {std::move(name), "DURATION", std::move(help), read};
}

Flag ChoiceFlag(std::string name, std::vector<std::string> choices,
                std::function<void(size_t)> choose, std::string help) {
  const auto read = [choices, choose = std::move(choose)](const std::string& text) {
    const auto chosen = std::ranges::find(choices, Word(text));
    if (chosen == choices.end()) {
      return InvalidArgument("%s is not one of %s%s", Quote(text), absl::StrJoin(choices, ", "),
                             Suggest(text, choices));
    }
    choose(chosen - choices.begin());
    return absl::OkStatus();
  };
  return {.name = std::move(name),
          .value_name = absl::StrJoin(choices, "|"),
          .help = std::move(help),
          .read = read,
          .choices = std::move(choices)};
}

Flag OnlyOnCommandLine(Flag flag) {
  flag.is_setting = false;
  return flag;
}

Flag Argument(Flag flag) {
  flag.place = Flag::Place::kArgument;
  return OnlyOnCommandLine(std::move(flag));
}

Flag OptionalArgument(Flag flag) {
  flag = Argument(std::move(flag));
  flag.place = Flag::Place::kOptionalArgument;
  return flag;
}

}  // namespace gradpool::cli
