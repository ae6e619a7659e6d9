#include "cli/display/screen.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "absl/strings/str_format.h"
#include "base/system/process.h"
#include "base/text/characters.h"

namespace gradpool::cli {
namespace {

// The alternate screen, with no cursor and no wrapping by the terminal.
constexpr char kEnter[] = "\x1b[?1049h\x1b[?25l\x1b[?7l";
constexpr char kLeave[] = "\x1b[?7h\x1b[?25h\x1b[?1049l";
constexpr char kHome[] = "\x1b[H";
constexpr char kClearLine[] = "\x1b[K";

void Send(const std::string& text) {
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

winsize Size() {
  winsize size = {};
  const bool is_known = ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row > 0 &&
                        size.ws_col > 1;  // The widest character takes two.
  return is_known ? size : winsize{.ws_row = 24, .ws_col = 80};
}

std::vector<std::string> Wrap(const std::vector<std::string>& lines, size_t columns) {
  std::vector<std::string> rows;
  for (std::string_view rest : lines) {
    do {
      std::string_view row = FirstColumns(rest, columns);
      const size_t space = row.rfind(' ');
      if (row.size() < rest.size() && space != std::string_view::npos)
        row = row.substr(0, space + 1);
      rows.emplace_back(row);
      rest.remove_prefix(row.size());
    } while (!rest.empty());
  }
  return rows;
}

}  // namespace

bool Screen::IsAvailable() {
  const char* kind = std::getenv("TERM");
  return isatty(STDOUT_FILENO) == 1 && (kind == nullptr || std::string_view(kind) != "dumb");
}

Screen::Screen() {
  const sigset_t handled = BlockSignals({SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH});
  signals_ = Descriptor(signalfd(-1, &handled, SFD_NONBLOCK | SFD_CLOEXEC));
  TakeOver();
}

Screen::~Screen() { HandBack(); }

void Screen::TakeOver() {
  if (termios keys; tcgetattr(STDIN_FILENO, &keys) == 0) {
    keyboard_ = keys;
    keys.c_lflag &= ~(ICANON | ECHO);
    keys.c_cc[VMIN] = 1;
    tcsetattr(STDIN_FILENO, TCSANOW, &keys);
  }
  Send(kEnter);
}

void Screen::HandBack() {
  Send(kLeave);
  if (keyboard_) tcsetattr(STDIN_FILENO, TCSANOW, &*keyboard_);
}

Screen::Event Screen::Wait(absl::Duration timeout) {
  if (quits_) return Event::kQuit;
  pollfd watched[] = {{signals_.number(), POLLIN}, {keyboard_ ? STDIN_FILENO : -1, POLLIN}};
  const absl::Duration bounded = std::clamp(timeout, absl::ZeroDuration(), absl::Hours(1));
  poll(watched, 2, absl::ToInt64Milliseconds(absl::Ceil(bounded, absl::Milliseconds(1))));
  if (char key = 0; watched[1].revents != 0) {
    quits_ = read(STDIN_FILENO, &key, 1) <= 0 || key == 'q' || key == 'Q';
  }
  Event event = Event::kNone;
  for (signalfd_siginfo received; read(signals_.number(), &received, sizeof received) > 0;) {
    event = Event::kRedraw;
    if (received.ssi_signo == SIGTSTP) {
      HandBack();
      raise(SIGSTOP);
      TakeOver();
    } else if (received.ssi_signo != SIGWINCH) {
      quits_ = true;
    }
  }
  return quits_ ? Event::kQuit : event;
}

bool Screen::Fits(const std::vector<std::string>& lines) {
  const winsize size = Size();
  return Wrap(lines, size.ws_col).size() <= size.ws_row;
}

void Screen::Draw(const std::vector<std::string>& lines) {
  const winsize size = Size();
  std::vector<std::string> rows = Wrap(lines, size.ws_col);
  if (rows.size() > size.ws_row) {
    rows[size.ws_row - 1] = absl::StrFormat("and %d more lines, which gradpool status shows",
                                            rows.size() - size.ws_row + 1);
  }
  rows.resize(size.ws_row);
  std::string frame;
  for (const std::string& row : rows)
    frame += (frame.empty() ? kHome : "\r\n") + (kClearLine + row);
  Send(frame);
}

}  // namespace gradpool::cli
