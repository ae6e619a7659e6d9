// A terminal that one command has to itself for a while.
#pragma once

#include <termios.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/system/descriptor.h"

namespace gradpool::cli {

// Takes the terminal over until it is destroyed, and hands it back while the process is suspended.
// Create it before any thread, because it blocks the signals that it handles. Not thread-safe.
class Screen {
 public:
  enum class Event { kNone, kRedraw, kQuit };

  // Whether standard output is a terminal that can be drawn on.
  static bool IsAvailable();

  Screen();
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;
  ~Screen();

  // Waits for "q", a signal that ends programs, or a change of size. Once it has said kQuit it
  // always does.
  Event Wait(absl::Duration timeout);

  // Whether Draw would show all of these printable lines.
  static bool Fits(const std::vector<std::string>& lines);
  // Wraps long lines, and says how many it had no room for.
  static void Draw(const std::vector<std::string>& lines);

 private:
  void TakeOver();
  void HandBack();

  Descriptor signals_;
  std::optional<termios> keyboard_;  // As it was, if standard input is a terminal.
  bool quits_ = false;
};

}  // namespace gradpool::cli
