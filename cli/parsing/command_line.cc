#include "cli/parsing/command_line.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/text/characters.h"
#include "base/text/text.h"
#include "cli/parsing/suggestion.h"

namespace gradpool::cli {
namespace {

constexpr size_t kHelpColumn = 32;

std::string Spelling(const Flag& flag) {
  return flag.place == Flag::Place::kFlag ? "--" + flag.name : absl::AsciiStrToUpper(flag.name);
}

std::string Footer(const std::vector<std::string>& examples, bool has_settings) {
  std::string footer = "Examples:\n";
  for (const std::string& example : examples) footer += "  " + example + "\n";
  if (!has_settings) return footer;
  return footer +
         "\nA flag such as --max-memory can also be the variable GRADPOOL_MAX_MEMORY, or the key\n"
         "max-memory in the TOML file of --config. A flag beats a variable, which beats the "
         "file.\n";
}

void Add(const Flag& flag, CLI::App& app) {
  const std::string names =
      (flag.letter != 0 ? std::string{'-', flag.letter, ','} : "") + Spelling(flag);
  CLI::Option* const option = flag.kind == Flag::Kind::kSwitch
                                  ? app.add_flag(names)
                                  : app.add_option(names)->type_name(flag.value_name);
  option->description(flag.help);
  if (flag.place == Flag::Place::kFlag) option->take_last();
  if (flag.place != Flag::Place::kFlag) option->type_name("");
  if (flag.place == Flag::Place::kArgument) option->required();
}

// Refuses the first word that the parser had no use for, a flag before any other.
absl::Status CheckNothingIsLeft(const Command& command, std::vector<std::string> left) {
  std::erase(left, "--");
  if (left.empty()) return absl::OkStatus();
  const auto stray = std::ranges::find_if(left, [](auto& word) { return word.starts_with('-'); });
  if (stray == left.end()) {
    return InvalidArgument("%s has no use for %s%s", command.name, Quote(left.front()),
                           command.run_program ? "; the workers' command goes after --" : "");
  }
  std::vector<std::string> known = {"--help"};
  for (const Flag& flag : command.flags) {
    if (flag.place == Flag::Place::kFlag) known.push_back(Spelling(flag));
  }
  const std::string name = stray->substr(0, stray->find('='));
  return InvalidArgument("%s has no flag %s%s", command.name, Printable(name),
                         Suggest(name, known));
}

}  // namespace

absl::StatusOr<CommandLine> ParseCommandLine(const Command& command,
                                             std::vector<std::string> words) {
  CommandLine line;
  const auto dashes = std::ranges::find(words, "--");
  if (command.run_program && dashes != words.end()) {
    line.program.assign(dashes + 1, words.end());
    words.erase(dashes, words.end());
  }
  std::ranges::reverse(words);  // CLI11 takes them from the back.

  CLI::App app(command.summary, "gradpool " + command.name);
  app.allow_extras()->footer(Footer(command.examples, command.has_settings()));
  app.get_formatter()->column_width(kHelpColumn);
  for (const Flag& flag : command.flags) Add(flag, app);
  try {
    app.parse(words);
  } catch (const CLI::CallForHelp&) {
    return CommandLine{.help = app.help()};
  } catch (const CLI::ParseError& error) {
    GP_RETURN_IF_ERROR(CheckNothingIsLeft(command, app.remaining()));
    return InvalidArgument("%s", error.what());
  }
  for (const Flag& flag : command.flags) {
    const std::vector<std::string>& texts = app.get_option(Spelling(flag))->results();
    if (texts.empty()) continue;
    if (flag.place == Flag::Place::kFlag && texts.back().starts_with("--")) {
      return InvalidArgument("%s lacks its %s", Spelling(flag), flag.value_name);
    }
    // Most likely a shell variable that is not set, and to go on would drop a token or a folder.
    if (texts.back().empty()) return InvalidArgument("%s is empty", Spelling(flag));
    line.given[flag.name] = {texts.back(), Spelling(flag)};
  }
  GP_RETURN_IF_ERROR(CheckNothingIsLeft(command, app.remaining()));
  if (command.run_program && line.program.empty()) {
    return InvalidArgument("the workers' command, after --, is required");
  }
  return line;
}

std::string Overview(const std::vector<Command>& commands) {
  CLI::App app("A parameter server that does not wait for slow or dead workers.", "gradpool");
  app.set_version_flag("--version");
  std::vector<std::string> examples;
  for (const Command& command : commands) {
    app.add_subcommand(command.name, command.summary);
    if (!command.examples.empty()) examples.push_back(command.examples.front());
  }
  return app.footer(Footer(examples, /*has_settings=*/true))->help();
}

}  // namespace gradpool::cli
