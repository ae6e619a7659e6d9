#include "tests/model/simulation/history.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <optional>

namespace gradpool::simulation {
namespace {

constexpr int64_t kFewestOfEachEvent = 10;

std::optional<uint64_t> NumberFromEnvironment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) return std::nullopt;
  return std::stoull(value);
}

// While it lives, a crash prints `message` first.
class LastWords {
 public:
  explicit LastWords(const std::string& message) {
    message_ = &message;
    Handle([](int signal) {
      [[maybe_unused]] const auto written =
          write(STDERR_FILENO, message_->data(), message_->size());
      Handle(SIG_DFL);
      std::raise(signal);
    });
  }
  ~LastWords() { Handle(SIG_DFL); }

 private:
  static void Handle(void (*handler)(int)) {
    for (const int signal : {SIGABRT, SIGSEGV}) std::signal(signal, handler);
  }

  static inline const std::string* message_ = nullptr;
};

}  // namespace

void History::Log(const std::string& line) {
  if (!failed_) log_.append(line).push_back('\n');
}

void History::Reached(const std::string& event) {
  ++tally_[event];
  Log("  (" + event + ")");
}

void History::Fail(const std::string& why) {
  Log("FAILED: " + why);
  failed_ = true;
}

void History::Expect(bool holds, const char* promise) {
  if (!holds) Fail(promise);
}

void History::ExpectSame(const std::string& actual, const std::string& expected,
                         const std::string& what) {
  if (actual != expected) Fail(what + "\n  is        " + actual + "\n  should be " + expected);
}

void PlayHistories(uint64_t count, const std::function<void(History&)>& play,
                   const std::vector<std::string>& events) {
  const std::optional<uint64_t> only = NumberFromEnvironment("GRADPOOL_SEED");
  const uint64_t last = only.value_or(NumberFromEnvironment("GRADPOOL_HISTORIES").value_or(count));
  Tally tally;
  for (uint64_t seed = only.value_or(1); seed <= last; ++seed) {
    const std::string advice =
        "Replay this history with GRADPOOL_SEED=" + std::to_string(seed) + "\n";
    const LastWords last_words(advice);
    History history(seed, tally);
    play(history);
    if (history.failed()) FAIL() << history.log() << advice;
    if (only) std::cout << history.log();
  }
  if (only || last < count) return;
  for (const std::string& event : events) {
    std::cout << tally[event] << "\t" << event << "\n";
    EXPECT_GE(tally[event], kFewestOfEachEvent) << "too few histories reach: " << event;
  }
}

}  // namespace gradpool::simulation
