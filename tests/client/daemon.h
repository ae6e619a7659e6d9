// `gradpool serve` in a process of its own, to be frozen or measured.
#pragma once

#include <sys/wait.h>

#include <csignal>
#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <string>

#include "base/process.h"
#include "tests/support/matchers.h"

namespace gradpool::test {

// The first word of a field of /proc/PID/status.
inline std::string StatusField(pid_t process, const std::string& field) {
  std::ifstream status("/proc/" + std::to_string(process) + "/status");
  for (std::string word; status >> word;) {
    if (word == field + ":" && status >> word) return word;
  }
  throw std::runtime_error("the process's status has no " + field);
}

// Of a field such as VmRSS.
inline int64_t MemoryOf(pid_t process, const std::string& field) {
  return std::stoll(StatusField(process, field)) * 1024;
}

// Returns once every thread of the child has stopped.
inline void Freeze(const Process& process) {
  process.Signal(SIGSTOP);
  siginfo_t stopped;
  waitid(P_PID, process.id(), &stopped, WSTOPPED);
}

class Daemon {
 public:
  explicit Daemon(uint64_t max_memory = uint64_t{1} << 30)
      : process_(
            Must(Process::Start({ProgramFolder() + "gradpool", "serve", "--listen", "127.0.0.1:0",
                                 "--max-memory", std::to_string(max_memory)}))) {
    const std::string ready = process_.ReadLine().value();
    address_ = ready.substr(ready.rfind(' ') + 1);
  }

  const std::string& address() const { return address_; }
  pid_t id() const { return process_.id(); }

  void Freeze() const { test::Freeze(process_); }
  void Thaw() const { process_.Signal(SIGCONT); }

 private:
  Process process_;
  std::string address_;
};

}  // namespace gradpool::test
