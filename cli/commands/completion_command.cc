// `gradpool completion`: a script for a shell, made from the description of the commands.
#include <memory>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "cli/commands/commands.h"
#include "cli/parsing/flags.h"

namespace gradpool::cli {
namespace {

using Kind = Flag::Kind;

bool IsArgument(const Flag& flag) { return flag.place != Flag::Place::kFlag; }

std::string Choices(const Flag& flag) { return absl::StrJoin(flag.choices, " "); }

// All three shells read this as one word, if it has no backslash.
std::string Quoted(const std::string& text) {
  return "'" + absl::StrReplaceAll(text, {{"'", "'\\''"}}) + "'";
}

// What bash's compgen is told, to find the flag's values.
std::string BashValues(const Flag& flag) {
  if (flag.kind == Kind::kFile) return "-f";
  return flag.kind == Kind::kFolder ? "-d" : "-W " + Quoted(Choices(flag));
}

std::string Bash(const std::vector<Command>& commands) {
  std::string names = "--help --version";
  std::string cases;
  for (const Command& command : commands) {
    names += " " + command.name;
    std::string flags = "--help";
    std::string arguments;
    for (const Flag& flag : command.flags) {
      if (IsArgument(flag)) {
        if (arguments.empty() && (flag.kind != Kind::kValue || !flag.choices.empty())) {
          arguments = BashValues(flag);
        }
        continue;
      }
      flags += " --" + flag.name;
      if (flag.kind == Kind::kSwitch) continue;
      absl::StrAppendFormat(&cases, "    '%s --%s '*) how=(%s) ;;\n", command.name, flag.name,
                            BashValues(flag));
    }
    if (!arguments.empty()) {
      absl::StrAppendFormat(&cases, "    '%s '*' word') how=(%s) ;;\n", command.name, arguments);
    }
    absl::StrAppendFormat(&cases, "    '%s '*) how=(-W %s) ;;\n", command.name, Quoted(flags));
  }
  return absl::StrFormat(R"sh(_gradpool() {
  local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]} kind=word how=(-W '')
  # Bash splits --flag=value into three words.
  if [[ $word == = ]]; then word=; fi
  if [[ $before == = ]]; then before=${COMP_WORDS[COMP_CWORD - 2]}; fi
  if [[ $word == -* ]]; then kind=flag; fi
  case "${COMP_WORDS[1]} $before $kind" in
%s  esac
  if ((COMP_CWORD == 1)); then how=(-W %s); fi
  if [[ " ${COMP_WORDS[*]:0:COMP_CWORD} " == *' -- '* ]]; then how=(-f); fi
  if [[ $before == -- ]]; then how=(-c); fi
  if [[ ${how[0]} != -W ]]; then compopt -o filenames 2>/dev/null; fi
  mapfile -t COMPREPLY < <(compgen "${how[@]}" -- "$word")
}
complete -F _gradpool gradpool
)sh",
                         cases, Quoted(names));
}

std::string ZshSpecification(const Flag& flag) {
  const auto escaped = [](const std::string& text) {
    return absl::StrReplaceAll(text, {{":", "\\:"}, {"[", "\\["}, {"]", "\\]"}});
  };
  std::string values = "(" + Choices(flag) + ")";
  if (flag.kind == Kind::kFile) values = "_files";
  if (flag.kind == Kind::kFolder) values = "_files -/";
  std::string value = absl::StrFormat(":%s:%s", escaped(flag.value_name), values);
  if (IsArgument(flag)) return value;
  if (flag.kind == Kind::kSwitch) return absl::StrFormat("--%s[%s]", flag.name, escaped(flag.help));
  return absl::StrFormat("--%s=[%s]%s", flag.name, escaped(flag.help), value);
}

std::string Zsh(const std::vector<Command>& commands) {
  std::string names;
  std::string cases;
  for (const Command& command : commands) {
    names += "\n    " + Quoted(command.name + ":" + command.summary);
    cases += "    " + command.name + ") _arguments -S --help";
    for (const Flag& flag : command.flags) cases += " \\\n      " + Quoted(ZshSpecification(flag));
    cases += command.run_program ? " '*:program:_files' ;;\n" : " ;;\n";
  }
  return absl::StrFormat(R"sh(#compdef gradpool
_gradpool() {
  local -a subcommands=(%s
  )
  if ((CURRENT == 2)); then
    _describe command subcommands
    return
  fi
  shift words
  ((CURRENT--))
  case $words[1] in
%s  esac
}
if [[ $funcstack[1] == _gradpool ]]; then _gradpool "$@"; else compdef _gradpool gradpool; fi
)sh",
                         names, cases);
}

std::string Fish(const std::vector<Command>& commands) {
  std::string script = "complete -c gradpool -f\n";
  for (const Command& command : commands) {
    absl::StrAppendFormat(&script, "complete -c gradpool -n __fish_use_subcommand -a %s -d %s\n",
                          command.name, Quoted(command.summary));
    const std::string start = absl::StrFormat(
        "complete -c gradpool -n 'test (commandline -opc)[2] = %s 2>/dev/null'", command.name);
    script += start + (command.run_program ? " -F -l help\n" : " -l help\n");
    for (const Flag& flag : command.flags) {
      script += start;
      if (!IsArgument(flag))
        script += " -l " + flag.name + (flag.kind == Kind::kSwitch ? "" : " -r");
      if (flag.kind == Kind::kFile) {
        script += " -F";
      } else {
        const bool is_folder = flag.kind == Kind::kFolder;
        script += " -f -a " + Quoted(is_folder ? "(__fish_complete_directories)" : Choices(flag));
      }
      script += " -d " + Quoted(flag.help) + "\n";
    }
  }
  return script;
}

}  // namespace

Command CompletionCommand() {
  const auto shell = std::make_shared<size_t>();
  const auto choose = [shell](size_t choice) { *shell = choice; };
  return {.name = "completion",
          .summary = "Print a shell's script for completing this command",
          .examples = {"source <(gradpool completion bash)",
                       "gradpool completion zsh > \"${fpath[1]}/_gradpool\"",
                       "gradpool completion fish > ~/.config/fish/completions/gradpool.fish"},
          .flags = {Argument(
              ChoiceFlag("shell", {"bash", "zsh", "fish"}, choose, "bash, zsh or fish"))},
          .run = [shell] {
            constexpr decltype(&Bash) kWriters[] = {Bash, Zsh, Fish};
            absl::PrintF("%s", kWriters[*shell](AllCommands()));
            return absl::OkStatus();
          }};
}

}  // namespace gradpool::cli
