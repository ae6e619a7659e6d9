#include "cli/cli.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "base/text.h"
#include "base/version.h"
#include "cli/commands.h"
#include "cli/demo_command.h"
#include "cli/run_command.h"

namespace gradpool::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;

// What the chosen subcommand is to do. Returns the exit status.
using Action = std::function<int()>;

int Report(const absl::Status& status) {
  if (status.ok()) return 0;
  std::fprintf(stderr, "gradpool: %s\n", std::string(status.message()).c_str());
  return kFailure;
}

// An option whose text `parse` reads into `value`.
template <typename Value, typename Parse>
CLI::Option* AddParsed(CLI::App& command, const std::string& name, Value& value, Parse parse,
                       const std::string& help) {
  const auto read = [name, &value, parse](const std::string& text) {
    const auto parsed = parse(text);
    if (!parsed.ok()) throw CLI::ValidationError(name, std::string(parsed.status().message()));
    value = *parsed;
  };
  return command.add_option_function<std::string>(name, read, help);
}

void AddServerOptions(CLI::App& command, ServerOptions& options) {
  command.add_option("--listen", options.listen, "Where to listen; port 0 picks a free one")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  AddParsed(command, "--max-memory", options.max_memory, ParseBytes,
            "For stored state and data in flight, such as 8GiB; by default 80% of the cgroup or "
            "machine")
      ->type_name("SIZE");
  AddParsed(command, "--stall-timeout", options.stall_timeout, ParseDuration,
            "Cut off a client whose transfer stands still for this long; by default 10s")
      ->type_name("DURATION");
  command.add_flag("--insecure", options.insecure,
                   "Allow an address other than loopback, with no authentication");
}

void AddServe(CLI::App& app, Action& action) {
  CLI::App& command = *app.add_subcommand("serve", "Run the daemon");
  const auto options = std::make_shared<ServerOptions>(ServerOptions{.listen = "127.0.0.1:7411"});
  AddServerOptions(command, *options);
  command.callback([&action, options] { action = [options] { return Report(Serve(*options)); }; });
}

void AddAdministration(CLI::App& app, Action& action) {
  const auto address = std::make_shared<std::string>();
  const auto name = std::make_shared<std::string>();
  const auto add = [&](CLI::App* command, const std::function<absl::Status()>& run) {
    command->add_option("address", *address, "By default $GRADPOOL_ADDRESS or 127.0.0.1:7411");
    command->callback([&action, run] { action = [run] { return Report(run()); }; });
  };
  add(app.add_subcommand("status", "Show what a daemon holds, and what each step waits for"),
      [address] { return Status(*address); });
  CLI::App* remove = app.add_subcommand("delete", "Delete a model or an accumulator");
  remove->add_option("name", *name, "What to delete")->required();
  add(remove, [address, name] { return Delete(*address, *name); });
  add(app.add_subcommand("stop", "Shut a daemon down"), [address] { return Stop(*address); });
}

void AddRun(CLI::App& app, Action& action, std::vector<std::string> after_dashes) {
  constexpr int kMostWorkers = 10000;
  CLI::App& command = *app.add_subcommand("run", "Start a server and a job's workers");
  command.footer("Example: gradpool run -n 4 -- python train.py");
  const auto options = std::make_shared<RunOptions>(RunOptions{.command = std::move(after_dashes)});
  command.add_option("-n,--workers", options->workers, "How many copies of the command to start")
      ->check(CLI::Range(1, kMostWorkers))
      ->capture_default_str();
  AddServerOptions(command, options->server);
  command.allow_extras(options->command.empty());  // So that the message below is the one shown.
  command.callback([&action, options] {
    if (options->command.empty()) throw CLI::RequiredError("The workers' command, after --,");
    action = [options] {
      const absl::StatusOr<int> status = Run(*options);
      return status.ok() ? *status : Report(status.status());
    };
  });
}

void AddDemo(CLI::App& app, Action& action) {
  CLI::App& command = *app.add_subcommand("demo", "Train a small network, to see that all works");
  command.callback([&action] { action = [] { return Report(Demo()); }; });
}

}  // namespace

int Main(int argc, char** argv) {
  CLI::App app("A parameter server that does not wait for slow or dead workers.", "gradpool");
  app.set_version_flag("--version", std::string("gradpool ") + kVersion);
  app.require_subcommand(0, 1);
  Action action = [&] {
    std::fputs(app.help().c_str(), stderr);
    return kWrongUsage;
  };
  AddServe(app, action);
  AddAdministration(app, action);
  // The workers' command is kept from the parser, which would read a word such as [1,2] as a list.
  char** const end = argv + argc;
  const bool is_run = argc > 1 && argv[1] == std::string_view("run");
  char** const dashes = is_run ? std::find(argv, end, std::string_view("--")) : end;
  AddRun(app, action, {dashes == end ? end : dashes + 1, end});
  AddDemo(app, action);
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  return action();
}

}  // namespace gradpool::cli
