#pragma once

#include <sys/types.h>

#include <csignal>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/system/descriptor.h"

namespace gradpool {

// A child process whose standard output can be read. It is killed when this is destroyed, and when
// the thread that started it ends, however that happens. Not thread-safe.
class Process {
 public:
  enum class Errors { kInherit, kWithOutput };

  // `arguments[0]` is the program's path.
  static absl::StatusOr<Process> Start(const std::vector<std::string>& arguments,
                                       Errors errors = Errors::kInherit);

  Process(Process&& other) noexcept;
  Process& operator=(Process&&) = delete;
  ~Process();

  pid_t id() const { return id_; }

  // With no newline. No value once the output has ended.
  std::optional<std::string> ReadLine();

  // Does nothing once the process has been seen to end.
  void Signal(int signal) const;

  // The exit status, or 128 and the number of the signal that ended it.
  int Wait();
  // The same, if it has ended.
  std::optional<int> Poll();

 private:
  Process(pid_t id, Descriptor output) : id_(id), output_(std::move(output)) {}
  std::optional<int> Reap(int options);

  pid_t id_;
  Descriptor output_;
  std::optional<int> status_;
};

// Blocks them on this thread and on those that it starts later, and returns their set.
sigset_t BlockSignals(std::initializer_list<int> signals);

// The folder of the running program, with a slash at its end.
std::string ProgramFolder();

}  // namespace gradpool
