#include "cli/parsing/config_file.h"

#include <toml++/toml.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/system/text_file.h"
#include "base/text/characters.h"
#include "base/text/text.h"
#include "cli/parsing/suggestion.h"

namespace gradpool::cli {
namespace {

using FlagsByName = std::map<std::string, const Flag*>;

void AddSettings(const Command& command, FlagsByName& flags) {
  for (const Flag& flag : command.flags) {
    if (flag.is_setting && flag.name != "config") flags.emplace(flag.name, &flag);
  }
}

std::string Where(const std::string& path, const toml::source_region& source) {
  return absl::StrFormat("%s, line %d", Printable(path), source.begin.line);
}

// As it would be written on the command line.
absl::StatusOr<std::string> TextOf(const toml::node& node, bool may_be_list) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* number = node.as_integer()) return std::to_string(number->get());
  if (const auto* number = node.as_floating_point()) return absl::StrFormat("%.15g", number->get());
  if (const auto* truth = node.as_boolean()) return std::string(truth->get() ? "true" : "false");
  if (!node.is_array() || !may_be_list) {
    return InvalidArgument("it takes one string, number or boolean");
  }
  std::string list;
  for (const toml::node& item : *node.as_array()) {
    GP_ASSIGN_OR_RETURN(const std::string text, TextOf(item, /*may_be_list=*/false));
    list += text + ",";
  }
  return list;
}

absl::StatusOr<GivenByFlag> ReadKeys(const std::string& path, const toml::table& table,
                                     const FlagsByName& flags) {
  GivenByFlag given;
  for (const auto& [key, node] : table) {
    const std::string written(key.str());
    const std::string where = Where(path, key.source());
    const auto found = flags.find(absl::StrReplaceAll(written, {{"_", "-"}}));
    if (found == flags.end()) {
      std::vector<std::string> known;
      known.reserve(flags.size());
      for (const auto& [name, flag] : flags) known.push_back(name);
      return InvalidArgument("%s: there is no key %s%s", where, Quote(written),
                             Suggest(written, known));
    }
    const Flag& flag = *found->second;
    const std::string origin = absl::StrFormat("%s: %s", where, written);
    absl::StatusOr<std::string> text = TextOf(node, flag.kind == Flag::Kind::kList);
    if (!text.ok()) return WithContext(text.status(), origin);
    if (flag.is_path() && !text->empty() && !text->starts_with("~/")) {
      *text = std::filesystem::path(path).parent_path() / *text;
    }
    if (!given.emplace(flag.name, Given{*text, origin}).second) {
      return InvalidArgument("%s is there twice, in two spellings", origin);
    }
  }
  return given;
}

absl::StatusOr<toml::table> Parse(const std::string& path) {
  GP_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    return InvalidArgument("%s is not TOML: %s. A line looks like: max-memory = \"8GiB\"",
                           Where(path, error.source()), Printable(error.description()));
  }
}

}  // namespace

absl::StatusOr<GivenByFlag> ReadConfigFile(const std::string& path, const Command& command,
                                           const std::vector<Command>& commands) {
  GP_ASSIGN_OR_RETURN(toml::table top, Parse(path));
  GivenByFlag given;
  FlagsByName all_flags;
  std::vector<std::string> names;
  for (const Command& each : commands) {
    AddSettings(each, all_flags);
    names.push_back(each.name);
    const toml::table* const table = top.get_as<toml::table>(each.name);
    if (table == nullptr) continue;
    FlagsByName flags;
    AddSettings(each, flags);
    GP_ASSIGN_OR_RETURN(GivenByFlag own, ReadKeys(path, *table, flags));
    if (each.name == command.name) given = std::move(own);
    top.erase(each.name);
  }
  for (const auto& [key, node] : top) {
    if (!node.is_table()) continue;
    const std::string written(key.str());
    return InvalidArgument("%s: a table is named for a command, and %s is none%s",
                           Where(path, key.source()), Quote(written), Suggest(written, names));
  }
  GP_ASSIGN_OR_RETURN(GivenByFlag shared, ReadKeys(path, top, all_flags));
  given.merge(shared);
  return given;
}

}  // namespace gradpool::cli
