// A subcommand, described as data. The parser, the GRADPOOL_* variables, the configuration file,
// the help and shell completion all come from this one description.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace gradpool::cli {

// A flag or a positional argument. flags.h makes the common kinds.
struct Flag {
  enum class Place { kFlag, kArgument, kOptionalArgument };
  enum class Kind { kValue, kSwitch, kFile, kFolder, kList };

  bool is_path() const { return kind == Kind::kFile || kind == Kind::kFolder; }

  std::string name;        // "max-memory", with no dashes in front.
  std::string value_name;  // "SIZE", for the help.
  std::string help;
  // Checks the text and keeps its value. Not called if none was given.
  std::function<absl::Status(const std::string&)> read;
  Kind kind = Kind::kValue;
  std::vector<std::string> choices;  // For completion.
  Place place = Place::kFlag;
  char letter = 0;
  bool is_setting = true;  // It may also come from a variable or from the configuration file.
  // A variable that the library reads by itself, and that stands in for this flag's own.
  std::string rival_variable;
  // Whether a flag from a stronger source has made this one moot. May be empty.
  std::function<bool()> is_overruled;
};

struct Command {
  bool has_settings() const { return std::ranges::any_of(flags, &Flag::is_setting); }

  std::string name;
  std::string summary;
  std::vector<std::string> examples;
  std::vector<Flag> flags;
  // Runs once the flags have been read. It owns what they write to.
  std::function<absl::Status()> run;
  // Instead of `run`, for a command that is given a program after "--". Returns the exit status.
  std::function<absl::StatusOr<int>(const std::vector<std::string>&)> run_program;
  // Shows the failure of `run`. By default it is a plain line on stderr.
  std::function<void(const std::string&)> report;
};

// A flag's text, and where it was found: "--listen", "GRADPOOL_LISTEN" or "a.toml, line 3: listen".
struct Given {
  std::string text;
  std::string origin;
};
using GivenByFlag = std::map<std::string, Given>;

}  // namespace gradpool::cli
