#include "cli/cli.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "base/text/characters.h"
#include "base/text/log.h"
#include "base/text/text.h"
#include "base/version.h"
#include "cli/commands/commands.h"
#include "cli/grpc_log.h"
#include "cli/parsing/command_line.h"
#include "cli/parsing/config_file.h"
#include "cli/parsing/environment.h"
#include "cli/parsing/suggestion.h"

namespace gradpool::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;

void Complain(const std::string& message) {
  absl::FPrintF(stderr, "gradpool: %s\n", Printable(message));
}

int WrongUsage(const absl::Status& status, const std::string& program) {
  Complain(std::string(status.message()));
  absl::FPrintF(stderr, "Run %s --help for more.\n", program);
  return kWrongUsage;
}

// No shell has seen the "~" of a variable, of a file, or of --flag=~/path.
std::string WithHome(const Flag& flag, const std::string& text) {
  const char* home = std::getenv("HOME");
  return flag.is_path() && home != nullptr && text.starts_with("~/") ? home + text.substr(1) : text;
}

absl::Status ReadFlags(const Command& command, const std::vector<Command>& commands,
                       const GivenByFlag& on_command_line) {
  const GivenByFlag in_variables = ReadVariables(command);
  GivenByFlag in_file;
  GivenByFlag outside_file = on_command_line;
  outside_file.insert(in_variables.begin(), in_variables.end());
  const Flag config = {.kind = Flag::Kind::kFile};
  if (const std::string path = WithHome(config, outside_file["config"].text); !path.empty()) {
    GP_ASSIGN_OR_RETURN(in_file, ReadConfigFile(path, command, commands));
  }
  std::set<std::string> settled;
  for (const GivenByFlag* source : {&on_command_line, &in_variables, &std::as_const(in_file)}) {
    std::vector<const Flag*> due;
    for (const Flag& flag : command.flags) {
      if (!source->contains(flag.name) || !settled.insert(flag.name).second) continue;
      const bool yields =
          !flag.is_setting || YieldsToRival(flag) || (flag.is_overruled && flag.is_overruled());
      if (source == &on_command_line || !yields) due.push_back(&flag);
    }
    for (const Flag* flag : due) {
      const Given& given = source->at(flag->name);
      GP_RETURN_IF_ERROR(WithContext(flag->read(WithHome(*flag, given.text)), given.origin));
    }
  }
  return absl::OkStatus();
}

int Run(const Command& command, const std::vector<Command>& commands,
        const std::vector<std::string>& words) {
  const absl::StatusOr<CommandLine> line = ParseCommandLine(command, words);
  if (!line.ok()) return WrongUsage(line.status(), "gradpool " + command.name);
  if (!line->help.empty()) {
    std::fputs(line->help.c_str(), stdout);
    return 0;
  }
  absl::Status status = ReadFlags(command, commands, line->given);
  if (!status.ok()) return WrongUsage(status, "gradpool " + command.name);
  for (const std::string& warning : FindMisspeltVariables(commands)) {
    Log(LogLevel::kWarning, warning);
  }
  CaptureGrpcLog();

  if (command.run_program) {
    const absl::StatusOr<int> exit_status = command.run_program(line->program);
    if (exit_status.ok()) return *exit_status;
    status = exit_status.status();
  } else {
    status = command.run();
  }
  if (status.ok()) return 0;
  (command.report ? command.report : Complain)(std::string(status.message()));
  return kFailure;
}

}  // namespace

int Main(int argc, char** argv) {
  const std::vector<Command> commands = AllCommands();
  if (argc < 2) {
    std::fputs(Overview(commands).c_str(), stderr);
    return kWrongUsage;
  }
  std::string name = argv[1];
  std::vector<std::string> words(argv + 2, argv + argc);
  if (name == "--version") {
    absl::PrintF("gradpool %s\n", kVersion);
    return 0;
  }
  if (name == "--help" || name == "-h" || name == "help") {
    if (words.empty()) {
      std::fputs(Overview(commands).c_str(), stdout);
      return 0;
    }
    name = words.front();
    words = {"--help"};
  }
  std::vector<std::string> known = {"--help", "--version"};
  for (const Command& command : commands) {
    if (command.name == name) return Run(command, commands, words);
    known.push_back(command.name);
  }
  std::string hint = Suggest(name, known);
  if (hint.empty() && name.starts_with('-')) hint = "; flags go after the command";
  return WrongUsage(InvalidArgument("there is no command %s%s", Quote(name), hint), "gradpool");
}

}  // namespace gradpool::cli
