#include "cli/commands/run_command_worker.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <string_view>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/text/text.h"

namespace gradpool::cli {
namespace {

// What a pipe holds. It also bounds a line, for a worker that never ends one.
constexpr size_t kPipeBytes = size_t{64} << 10;

// PyTorch's error asks for $MASTER_ADDR, which would only start DDP beside the job.
constexpr std::string_view kNoProcessGroup = "environment variable MASTER_ADDR expected";
constexpr std::string_view kFrontEnds =
    "gradpool: this worker tried to start a process group, which a gradpool job does not use. If "
    "its framework did so, change one line:\n"
    "  from gradpool.transformers import Trainer\n"
    "  from gradpool.accelerate import Accelerator\n"
    "  lightning.Trainer(strategy=gradpool.lightning.Strategy())\n";

std::vector<std::string> EnvironmentWith(std::map<std::string, std::string> variables) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    const size_t equals = text.find('=');
    variables.try_emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  std::vector<std::string> entries;
  entries.reserve(variables.size());
  for (const auto& [name, value] : variables)
    entries.push_back(absl::StrFormat("%s=%s", name, value));
  return entries;
}

std::vector<char*> Pointers(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1, nullptr);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

// In the child of a process with threads, where only system calls are safe. A failure is written
// to `report`, which closes by itself on success.
[[noreturn]] void Become(char** command, char** environment, pid_t parent, int out, int err,
                         int report) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  std::signal(SIGPIPE, SIG_DFL);
  // Outside the terminal's foreground group, a read from it would stop the worker.
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(out, STDOUT_FILENO);
  dup2(err, STDERR_FILENO);
  if (getppid() == parent) execvpe(command[0], command, environment);
  const int error = errno;
  _exit(write(report, &error, sizeof error) < 0 ? 126 : 127);
}

}  // namespace

absl::StatusOr<std::unique_ptr<WorkerProcess>> WorkerProcess::Start(
    int rank, std::vector<std::string> command, std::map<std::string, std::string> variables) {
  std::vector<std::string> environment = EnvironmentWith(std::move(variables));
  std::vector<char*> words = Pointers(command);
  std::vector<char*> entries = Pointers(environment);
  std::unique_ptr<WorkerProcess> worker(new WorkerProcess(rank));

  int out[2] = {-1, -1};
  int err[2] = {-1, -1};
  int report[2] = {-1, -1};
  const pid_t parent = getpid();
  const bool has_pipes =
      pipe2(out, O_CLOEXEC) == 0 && pipe2(err, O_CLOEXEC) == 0 && pipe2(report, O_CLOEXEC) == 0;
  const pid_t pid = has_pipes ? fork() : -1;
  if (pid == 0) Become(words.data(), entries.data(), parent, out[1], err[1], report[1]);
  int error = errno;

  for (const int end : {out[1], err[1], report[1]}) close(end);
  worker->pid_ = pid < 0 ? 0 : pid;
  worker->outputs_[0].pipe = out[0];
  worker->outputs_[1].pipe = err[0];
  const bool failed = pid < 0 || read(report[0], &error, sizeof error) > 0;
  close(report[0]);
  if (failed)
    return FailedPrecondition("cannot run %s: %s", Quote(command[0]), std::strerror(error));
  for (const Output& output : worker->outputs_) fcntl(output.pipe, F_SETFL, O_NONBLOCK);
  return worker;
}

WorkerProcess::~WorkerProcess() {
  Signal(SIGKILL);
  if (pid_ != 0) waitpid(pid_, nullptr, 0);
  for (const Output& output : outputs_) close(output.pipe);
}

void WorkerProcess::Watch(std::vector<pollfd>& watched) const {
  for (const Output& output : outputs_) watched.push_back({output.pipe, POLLIN});
}

void WorkerProcess::Signal(int signal) const {
  if (pid_ != 0) kill(-pid_, signal);
}

void WorkerProcess::Relay(Output& output, bool is_last) const {
  std::array<char, kPipeBytes> buffer;
  const ssize_t count = output.pipe < 0 ? -1 : read(output.pipe, buffer.data(), buffer.size());
  if (count > 0) output.partial_line.append(buffer.data(), count);
  if (count == 0) close(std::exchange(output.pipe, -1));

  std::string_view rest = output.partial_line;
  while (!rest.empty()) {
    // A progress bar ends its lines with a carriage return.
    size_t end = rest.find_first_of("\r\n");
    if (end != std::string_view::npos && rest.substr(end, 2) == "\r\n") ++end;
    if (end == std::string_view::npos && !is_last && rest.size() < kPipeBytes) break;
    const std::string_view line = rest.substr(0, end);
    std::fprintf(output.sink, "[%d] ", rank_);
    std::fwrite(line.data(), 1, line.size(), output.sink);
    std::fputc(end == std::string_view::npos ? '\n' : rest[end], output.sink);
    if (line.find(kNoProcessGroup) != std::string_view::npos)
      absl::FPrintF(stderr, "%s", kFrontEnds);
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
  }
  output.partial_line.erase(0, output.partial_line.size() - rest.size());
  std::fflush(output.sink);
}

std::optional<int> WorkerProcess::Update() {
  int how = 0;
  const bool has_ended = waitpid(pid_, &how, WNOHANG) == pid_;
  for (Output& output : outputs_) Relay(output, has_ended);
  if (!has_ended) return std::nullopt;
  pid_ = 0;
  if (WIFSIGNALED(how)) {
    absl::FPrintF(stderr, "gradpool: worker %d was ended by signal %d (%s)\n", rank_, WTERMSIG(how),
                  strsignal(WTERMSIG(how)));
    return 128 + WTERMSIG(how);
  }
  if (WEXITSTATUS(how) != 0) {
    absl::FPrintF(stderr, "gradpool: worker %d exited with status %d\n", rank_, WEXITSTATUS(how));
  }
  return WEXITSTATUS(how);
}

}  // namespace gradpool::cli
