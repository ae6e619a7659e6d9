#include "base/system/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"

namespace gradpool {

absl::StatusOr<Process> Process::Start(const std::vector<std::string>& arguments, Errors errors) {
  const auto failure = [&] {
    return FailedPrecondition("cannot start %s: %s", Quote(arguments[0]), std::strerror(errno));
  };
  // Made before the fork, because the child of a threaded process may not allocate.
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = const_cast<char*>(arguments[i].c_str());
  int ends[2];
  if (access(argv[0], X_OK) != 0 || pipe2(ends, O_CLOEXEC) != 0) return failure();
  Descriptor output(ends[0]);
  const Descriptor childs_end(ends[1]);

  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(ends[1], STDOUT_FILENO);
    if (errors == Errors::kWithOutput) dup2(ends[1], STDERR_FILENO);
    if (getppid() == parent) execv(argv[0], argv.data());
    _exit(127);
  }
  if (child < 0) return failure();
  return Process(child, std::move(output));
}

Process::Process(Process&& other) noexcept
    : id_(other.id_), output_(std::move(other.output_)), status_(std::exchange(other.status_, 0)) {}

Process::~Process() {
  Signal(SIGKILL);
  Wait();
}

std::optional<std::string> Process::ReadLine() {
  std::string line;
  for (char next = 0;;) {
    const ssize_t count = read(output_.number(), &next, 1);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0 && line.empty()) return std::nullopt;
    if (count <= 0 || next == '\n') return line;
    line += next;
  }
}

void Process::Signal(int signal) const {
  if (!status_) kill(id_, signal);
}

int Process::Wait() {
  while (!Reap(0)) continue;
  return *status_;
}

std::optional<int> Process::Poll() { return Reap(WNOHANG); }

std::optional<int> Process::Reap(int options) {
  if (status_) return status_;
  int status = 0;
  const pid_t reaped = waitpid(id_, &status, options);
  if (reaped == id_) status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  // With SIGCHLD ignored, the system reaps children itself and keeps no status.
  if (reaped < 0 && errno == ECHILD) status_ = 0;
  return status_;
}

sigset_t BlockSignals(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  return set;
}

std::string ProgramFolder() {
  return std::filesystem::read_symlink("/proc/self/exe").remove_filename();
}

}  // namespace gradpool
