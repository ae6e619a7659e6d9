#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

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
  Process(pid_t id, int output) : id_(id), output_(output) {}
  std::optional<int> Reap(int options);

  pid_t id_;
  int output_;
  std::optional<int> status_;
};

// The folder of the running program, with a slash at its end.
std::string ProgramFolder();

}  // namespace gradpool
