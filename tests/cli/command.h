// The built `gradpool` program, run as a user runs it.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <utility>
#include <vector>

#include "base/system/process.h"
#include "tests/support/eventually.h"
#include "tests/support/local_server.h"

namespace gradpool::test {

using Words = std::vector<std::string>;

// It would clear a terminal, end a line, a label and a JSON string, and reverse what follows.
inline const std::string kNastyName = "a\x1b[2J\n\"}\\" + std::string{'\xe2', '\x80', '\xae'} + "z";
inline const std::string kNastyNameShown = R"("a\x1b[2J\x0a\"}\\\u202ez")";

inline Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline Words Gradpool(const Words& arguments) {
  return Words{ProgramFolder() + "gradpool"} + arguments;
}

// `command` is looked up on the PATH, and may have "NAME=value" words in front.
inline Process Start(const Words& command) {
  return Must(Process::Start(Words{"/usr/bin/env"} + command, Process::Errors::kWithOutput));
}

struct Outcome {
  int status;
  std::string text;  // Standard output and error.
};

inline Outcome Finish(Process& process) {
  std::string text;
  while (const auto line = process.ReadLine()) text += *line + "\n";
  return {process.Wait(), text};
}

inline Outcome RunToEnd(const Words& command) {
  Process process = Start(command);
  return Finish(process);
}

inline std::string OutputOf(const Words& command) {
  Outcome outcome = RunToEnd(command);
  if (outcome.status != 0) throw std::runtime_error(command[0] + " failed: " + outcome.text);
  return std::move(outcome.text);
}

inline std::string ReadFile(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

class Scratch {
 public:
  Scratch() { EXPECT_NE(mkdtemp(path_.data()), nullptr); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { std::filesystem::remove_all(path_); }

  const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

  // Returns the path.
  std::string Write(const std::string& name, const std::string& text) const {
    std::ofstream(*this / name, std::ios::binary) << text;
    return *this / name;
  }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "gradpool-XXXXXX";
};

// `gradpool serve` on a free port, with its log in a file.
class Served {
 public:
  // `prefix` has variables to set, or a program that runs the daemon.
  explicit Served(const Words& flags = {}, const Words& prefix = {})
      : process(Start(prefix + Words{"sh", "-c", R"(exec "$@" 2>"$0")", scratch_ / "log"} +
                      Gradpool({"serve", "--listen", "127.0.0.1:0"}) + flags)),
        ready(process.ReadLine().value_or("")),
        address(ready.substr(ready.rfind(' ') + 1)) {
    if (ready.empty()) throw std::runtime_error("the daemon did not start: " + log());
  }

  std::string log() const { return ReadFile(scratch_ / "log"); }

 private:
  const Scratch scratch_;

 public:
  Process process;
  const std::string ready;
  const std::string address;
};

}  // namespace gradpool::test
