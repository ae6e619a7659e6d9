// `gradpool serve` in a process of its own, to be frozen or measured.
#pragma once

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <fstream>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/system/process.h"
#include "tests/support/matchers.h"
#include "tests/support/ports.h"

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
      : Daemon("127.0.0.1:0", {"--max-memory", std::to_string(max_memory)}) {}

  // Returns once it listens.
  Daemon(const std::string& listen, std::vector<std::string> flags)
      : process_(Start(listen, std::move(flags))) {
    const std::string ready = process_.ReadLine().value();
    address_ = ready.substr(ready.rfind(' ') + 1);
  }

  const std::string& address() const { return address_; }
  pid_t id() const { return process_.id(); }
  Process& process() { return process_; }

  void Freeze() const { test::Freeze(process_); }
  void Thaw() const { process_.Signal(SIGCONT); }

 private:
  static Process Start(const std::string& listen, std::vector<std::string> flags) {
    flags.insert(flags.begin(), {ProgramFolder() + "gradpool", "serve", "--listen", listen});
    if (std::ranges::count(flags, "--data-dir") == 0) flags.emplace_back("--in-memory");
    return Must(Process::Start(flags));
  }

  Process process_;
  std::string address_;
};

// Daemons that keep their addresses over restarts. One shard is a lone server.
class Cluster {
 public:
  // Every shard gets the flags, with its own number in place of any "{shard}".
  explicit Cluster(int shards, std::vector<std::string> flags = {})
      : ports_(shards), flags_(std::move(flags)), daemons_(shards) {
    for (int shard = 0; shard < shards; ++shard) Start(shard);
  }

  const std::string& address(int shard = 0) const { return ports_.addresses()[shard]; }
  Daemon& operator[](int shard) { return *daemons_[shard]; }

  // Kills the shard first if it runs.
  void Start(int shard) {
    const std::string number = std::to_string(shard);
    std::vector<std::string> flags = {"--shard", number, "--shards",
                                      absl::StrJoin(ports_.addresses(), ",")};
    for (const std::string& flag : flags_)
      flags.push_back(absl::StrReplaceAll(flag, {{"{shard}", number}}));
    daemons_[shard].reset();
    daemons_[shard].emplace(address(shard), std::move(flags));
  }

  // Returns its exit status.
  int End(int shard, int signal) {
    daemons_[shard]->process().Signal(signal);
    return daemons_[shard]->process().Wait();
  }

 private:
  Ports ports_;
  std::vector<std::string> flags_;
  std::vector<std::optional<Daemon>> daemons_;
};

}  // namespace gradpool::test
