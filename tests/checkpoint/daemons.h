// Real daemons with a data folder, to be killed and started again at the same addresses.
#pragma once

#include <csignal>
#include <iostream>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/system/process.h"
#include "tests/checkpoint/files.h"
#include "tests/client/helpers.h"
#include "tests/support/ports.h"

namespace gradpool::test {

inline Outcome RunGradpool(const Words& words) { return RunToEnd(Gradpool(words)); }

class Daemons {
 public:
  using Flags = std::map<std::string, std::string>;

  // One for each folder. They may be the same.
  explicit Daemons(std::vector<std::string> folders, Flags flags = {})
      : folders_(std::move(folders)),
        flags_(std::move(flags)),
        ports_(size()),
        processes_(folders_.size()) {
    flags_.insert({{"--checkpoint-every", "never"}, {"--max-memory", "1GiB"}});
    Start();
  }
  Daemons(const std::string& folder, int shards, Flags flags = {})
      : Daemons(std::vector(shards, folder), std::move(flags)) {}
  ~Daemons() {
    if (testing::Test::HasFailure() || std::uncaught_exceptions() > 0) std::cerr << log();
  }

  int size() const { return static_cast<int>(folders_.size()); }
  const std::string& address() const { return ports_.addresses().front(); }
  const Process& operator[](int shard) const { return processes_[shard].value(); }
  Client Connect(std::string worker = "") const { return ConnectAs(address(), std::move(worker)); }
  // What they have all written to stderr.
  std::string log() const { return ReadFile(logs_ / "log"); }

  // Starts those that are down, and returns once each listens or has given up.
  void Start() {
    std::vector<Process*> started;
    for (int shard = 0; shard < size(); ++shard) {
      if (processes_[shard]) continue;
      started.push_back(&processes_[shard].emplace(Must(Process::Start(CommandOf(shard)))));
    }
    for (Process* process : started) process->ReadLine();
  }

  void Kill(int shard) { processes_[shard].reset(); }
  void KillAll() {
    for (const auto& process : processes_) {
      if (process) process->Signal(SIGKILL);
    }
    for (auto& process : processes_) process.reset();
  }
  void CrashAndRestart() {
    KillAll();
    Start();
  }

  // These wait for the end, and return the exit status.
  int Wait(int shard) {
    WaitUntil("a daemon ends", [&] { return processes_[shard]->Poll().has_value(); });
    const int status = processes_[shard]->Wait();
    processes_[shard].reset();
    return status;
  }
  std::vector<int> Wait() {
    std::vector<int> statuses(size());
    for (int shard = 0; shard < size(); ++shard) statuses[shard] = Wait(shard);
    return statuses;
  }
  std::vector<int> Terminate() {
    for (const auto& process : processes_) process->Signal(SIGTERM);
    return Wait();
  }

 private:
  std::vector<std::string> CommandOf(int shard) const {
    Flags flags = flags_;
    flags["--listen"] = ports_.addresses()[shard];
    flags["--data-dir"] = folders_[shard];
    if (size() > 1) {
      flags["--shard"] = std::to_string(shard);
      flags["--shards"] = absl::StrJoin(ports_.addresses(), ",");
    }
    std::vector<std::string> words = {
        "/bin/sh", "-c", R"(exec "$@" 2>>"$0")", logs_ / "log", ProgramFolder() + "gradpool",
        "serve"};
    for (const auto& [name, value] : flags) words.insert(words.end(), {name, value});
    return words;
  }

  Scratch logs_;
  std::vector<std::string> folders_;
  Flags flags_;
  Ports ports_;
  std::vector<std::optional<Process>> processes_;
};

// For a test that runs on a lone server and on a cluster.
class OnShards : public testing::TestWithParam<int> {
 protected:
  Daemons Launch(Daemons::Flags flags = {}) const {
    return {folder_.path(), GetParam(), std::move(flags)};
  }
  std::string PathOf(int64_t number) const {
    return folder_ / absl::StrFormat("checkpoint-%08d", number);
  }
  static std::vector<int> Everywhere(int status) {
    std::vector<int> statuses(GetParam(), status);
    return statuses;
  }

  Scratch folder_;
};

// Every tensor of a state, by a name of its own.
inline NamedTensors Flatten(const ModelState& state) {
  NamedTensors all = state.variables;
  all["the step"] = Tensor::Scalar(state.step);
  const auto add = [&](const std::string& owner, const NamedTensors& tensors) {
    for (const auto& [name, value] : tensors) all[absl::StrCat(owner, "/", name)] = value;
  };
  for (const auto& [name, slots] : state.optimizer_state) add(name, slots);
  for (const auto& [name, rows] : state.tables) {
    add(name, rows.state);
    add(name, {{"ids", rows.ids}, {"values", rows.values}});
  }
  return all;
}

inline testing::AssertionResult SameState(const ModelState& got, const ModelState& wanted) {
  NamedTensors tensors = Flatten(got);
  for (const auto& [name, value] : Flatten(wanted)) {
    const auto other = tensors.extract(name);
    if (!other || !SameBits(other.mapped(), value)) {
      return testing::AssertionFailure() << name << " differs";
    }
  }
  if (!tensors.empty()) return testing::AssertionFailure() << "there is " << tensors.begin()->first;
  if (got.hyperparameters == wanted.hyperparameters) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the hyperparameters differ";
}

}  // namespace gradpool::test
