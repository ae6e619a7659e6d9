// `gradpool top`: the status, kept up to date.
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "base/text/characters.h"
#include "base/text/log_options.h"
#include "base/text/text.h"
#include "base/threads/clock.h"
#include "cli/commands/commands.h"
#include "cli/commands/daemon.h"
#include "cli/display/screen.h"
#include "cli/display/status_text.h"
#include "cli/parsing/flags.h"

namespace gradpool::cli {
namespace {

// A daemon that is silent for longer is shown to be, while the call goes on.
constexpr absl::Duration kPatience = absl::Seconds(2);
constexpr size_t kMostWorkersShown = 256;

struct TopOptions {
  Daemon daemon;
  absl::Duration interval = absl::Seconds(1);
  int64_t iterations = 0;
};

// The latest that is known of a daemon, which may come and go.
class Monitor {
 public:
  explicit Monitor(const Daemon& daemon) : daemon_(daemon) {}

  void Update(const std::function<bool()>& interrupted = {}) { problem_ = Ask(interrupted); }

  const absl::Status& problem() const { return problem_; }

  // Whether to try again is of no use, as with a malformed address or a wrong token.
  bool IsHopeless() const {
    return !server_ && !problem_.ok() && !absl::IsUnavailable(problem_) &&
           !absl::IsDeadlineExceeded(problem_) && !absl::IsCancelled(problem_);
  }

  std::vector<std::string> Lines(size_t most_workers = SIZE_MAX) const {
    const absl::Time now = MonotonicNow();
    const bool is_silent = now - asked_ > kPatience && answered_ < asked_;
    std::vector<std::string> lines;
    if (server_) lines = StatusLines(client_->address(), *server_, most_workers);
    if (server_ && problem_.ok() && !is_silent) return lines;
    std::string notice = "NO ANSWER";
    notice += server_ ? " for " + FormatSeconds(now - answered_) : " yet";
    if (!problem_.ok()) notice += ": " + Printable(std::string(problem_.message()));
    lines.insert(lines.begin(), {notice, ""});
    return lines;
  }

 private:
  // A client keeps the token with which it connected. A pipe cannot be read again.
  bool TokenMayBeNew() const {
    std::error_code ignored;
    return absl::IsUnauthenticated(problem_) &&
           std::filesystem::is_regular_file(daemon_.token_file, ignored);
  }

  absl::Status Ask(const std::function<bool()>& interrupted) {
    asked_ = MonotonicNow();
    if (!client_ || TokenMayBeNew()) {
      GP_ASSIGN_OR_RETURN(client_, ConnectBriefly(daemon_, interrupted));
    }
    GP_ASSIGN_OR_RETURN(server_, client_->Info({.interrupted = interrupted}));
    answered_ = MonotonicNow();
    return absl::OkStatus();
  }

  const Daemon& daemon_;
  std::optional<Client> client_;
  std::optional<ServerInfo> server_;
  absl::Status problem_;
  absl::Time asked_;
  absl::Time answered_;
};

void Draw(const Monitor& monitor) {
  size_t workers = kMostWorkersShown;
  while (workers > 1 && !Screen::Fits(monitor.Lines(workers))) workers -= 1 + workers / 8;
  Screen::Draw(monitor.Lines(workers));
}

absl::Status ShowLive(const TopOptions& options) {
  ConfigureLog({.level = LogLevel::kError});  // A line on stderr would land among the tables.
  Screen screen;
  Monitor monitor(options.daemon);
  absl::Time drawn = MonotonicNow();
  const auto quits_within = [&](absl::Duration timeout) {
    const Screen::Event event = screen.Wait(timeout);
    if (event == Screen::Event::kRedraw || MonotonicNow() - drawn >= absl::Seconds(1)) {
      Draw(monitor);
      drawn = MonotonicNow();
    }
    return event == Screen::Event::kQuit;
  };
  for (int64_t done = 1;; ++done) {
    const absl::Time next = MonotonicNow() + options.interval;
    monitor.Update([&] { return quits_within(absl::ZeroDuration()); });
    if (monitor.IsHopeless() || done == options.iterations) return monitor.problem();
    Draw(monitor);
    do {
      if (quits_within(next - MonotonicNow())) return absl::OkStatus();
    } while (MonotonicNow() < next);
  }
}

absl::Status PrintInTurn(const TopOptions& options) {
  Monitor monitor(options.daemon);
  for (int64_t done = 1;; ++done) {
    monitor.Update();
    const bool is_last = monitor.IsHopeless() || done >= options.iterations;
    if (is_last && !monitor.problem().ok()) return monitor.problem();
    absl::PrintF("%s%s\n", done > 1 ? "\n" : "", absl::StrJoin(monitor.Lines(), "\n"));
    if (std::fflush(stdout) != 0 || is_last) return absl::OkStatus();
    absl::SleepFor(options.interval);
  }
}

}  // namespace

Command TopCommand() {
  const auto options = std::make_shared<TopOptions>();
  options->daemon.client.require_all_shards = false;
  options->daemon.client.on_warning = [](const std::string&) {};  // The screen says as much.
  Command command = {
      .name = "top",
      .summary = "Show the status live; q quits",
      .examples = {"gradpool top", "gradpool top --interval 10s --iterations 60 > job.log"},
      .flags = {DurationFlag("interval", options->interval, "Between updates"),
                CountFlag("iterations", options->iterations, 0,
                          "Updates; 0 is no end on a terminal, and one elsewhere")},
      .run = [options] {
        return Screen::IsAvailable() ? ShowLive(*options) : PrintInTurn(*options);
      }};
  AddDaemonFlags(command, options->daemon);
  return command;
}

}  // namespace gradpool::cli
