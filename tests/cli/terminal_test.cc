// `gradpool top` and shell completion, on a pseudo-terminal.
#include <fcntl.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "absl/strings/str_split.h"
#include "tests/cli/command.h"

namespace gradpool::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

constexpr char kTakenOver[] = "\x1b[?1049h";
constexpr char kHandedBack[] = "\x1b[?25h\x1b[?1049l";

// A command with a terminal of its own.
class Terminal {
 public:
  explicit Terminal(const Words& command, uint16_t rows = 24) {
    unlockpt(outside_);
    const std::string device = ptsname(outside_);
    inside_ = open(device.c_str(), O_RDWR | O_NOCTTY | O_CLOEXEC);
    Resize(rows);
    const char* attach = R"(exec setsid --ctty env "$@" <"$0" >"$0" 2>&1)";
    process_.emplace(Start(Words{"TERM=xterm", "sh", "-c", attach, device} + command));
  }
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal() {
    close(inside_);
    close(outside_);
  }

  Process& process() { return *process_; }

  void Type(const std::string& keys) const {
    ASSERT_EQ(write(outside_, keys.data(), keys.size()), std::ssize(keys));
  }

  void Resize(uint16_t rows) const {
    const winsize size = {.ws_row = rows, .ws_col = 120};
    ioctl(outside_, TIOCSWINSZ, &size);
  }

  // Returns all that was new up to the end of `text`.
  std::string Await(const std::string& text) {
    WaitUntil("the terminal shows " + text, [&] {
      std::array<char, 4096> buffer;
      const ssize_t count = read(outside_, buffer.data(), buffer.size());
      if (count > 0) unread_.append(buffer.data(), count);
      return unread_.find(text) != std::string::npos;
    });
    std::string shown = unread_.substr(0, unread_.find(text) + text.size());
    unread_.erase(0, shown.size());
    return shown;
  }

  bool Echoes() const {
    termios modes;
    return tcgetattr(inside_, &modes) == 0 && (modes.c_lflag & (ECHO | ICANON)) == (ECHO | ICANON);
  }

 private:
  const int outside_ = posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
  int inside_;
  std::optional<Process> process_;
  std::string unread_;
};

Words Top(const std::string& address) {
  return Gradpool({"top", address, "--interval", "20ms", "--timeout", "300ms"});
}

TEST(TopTest, HandsTheTerminalBackHoweverItEnds) {
  const LocalServer server;
  for (const std::string keys : {"q", "\x03", ""}) {
    Terminal terminal(Top(server.address()));
    terminal.Await("no model");
    EXPECT_FALSE(terminal.Echoes());
    keys.empty() ? terminal.process().Signal(SIGTERM) : terminal.Type(keys);
    terminal.Await(kHandedBack);
    EXPECT_EQ(terminal.process().Wait(), 0);
    EXPECT_TRUE(terminal.Echoes());
  }
}

TEST(TopTest, HandsTheTerminalBackWhileSuspended) {
  const LocalServer server;
  Terminal terminal(Top(server.address()));
  terminal.Await("no model");
  terminal.Type("\x1a");
  terminal.Await(kHandedBack);
  WaitUntil("it echoes", [&] { return terminal.Echoes(); });
  WaitUntil("it has taken over again", [&] {
    terminal.process().Signal(SIGCONT);
    return !terminal.Echoes();
  });
  terminal.Await(kTakenOver);
}

TEST(TopTest, FollowsTheStepsAndOutlivesTheDaemon) {
  LocalServer server;
  const Model model = Must(server.Connect(kNastyName).OpenModel("net", ScalarModel()));
  Terminal terminal(Top(server.address()));
  terminal.Await("step 0 has");
  Must(model.Step(ScalarGradient(1), 0));
  EXPECT_THAT(terminal.Await("step 1 has") + terminal.Await(kNastyNameShown),
              Not(HasSubstr("\x1b[2J")));

  server.Close();
  terminal.Await("NO ANSWER for");
  const LocalServer again({.listen = server.address()});
  terminal.Await("no model");
}

TEST(TopTest, TakesUpANewTokenFromItsFile) {
  const Scratch scratch;
  const std::string file = scratch.Write("token", "first");
  Server server = Must(Server::Start({.token_file = file}));
  Terminal terminal(Top(server.address()) + Words{"--token-file", file});
  terminal.Await("no model");

  server.Close();
  terminal.Await("NO ANSWER for");
  scratch.Write("token", "second");
  const Server again = Must(Server::Start({.listen = server.address(), .token_file = file}));
  Must(Must(Connect(again.address(), {.token = "second"})).OpenModel("net", ScalarModel()));
  terminal.Await("step 0 has");
}

TEST(TopTest, QuitsWhileAFrozenDaemonKeepsItWaiting) {
  const Served served;
  Terminal terminal(Gradpool({"top", served.address, "--interval", "20ms", "--timeout", "never"}));
  terminal.Await("no model");
  served.process.Signal(SIGSTOP);
  terminal.Await("NO ANSWER for");
  terminal.Type("q");
  terminal.Await(kHandedBack);
  EXPECT_EQ(terminal.process().Wait(), 0);
}

TEST(TopTest, ASmallWindowKeepsTheWorkerThatTheStepWaitsFor) {
  const LocalServer server;
  std::vector<Model> models;
  for (const char* name : {"a", "b", "c", "d", "e", "f", "slow"}) {
    models.push_back(Must(server.Connect(name).OpenModel("net", ScalarModel({.quorum = 7}))));
    Must(models.back().Push(ScalarGradient(1), 0));
  }
  for (int i = 0; i < 6; ++i) Must(models[i].Push(ScalarGradient(1), 1));

  Terminal terminal(Top(server.address()), /*rows=*/12);
  EXPECT_THAT(terminal.Await("and 5 more workers"), testing::ContainsRegex("slow +awaited"));
  terminal.Resize(13);
  terminal.Await("and 4 more workers");
}

TEST(TopTest, WithNoTerminalItPrintsPlainTextAndEnds) {
  const LocalServer server;
  const std::string once = OutputOf(Top(server.address()));
  EXPECT_THAT(once, AllOf(HasSubstr("no model"), Not(HasSubstr("\x1b"))));
  EXPECT_EQ(OutputOf(Top(server.address()) + Words{"--iterations", "2"}), once + "\n" + once);
}

const struct {
  const char* typed;
  const char* completed;
} kCompletions[] = {
    {"sta", "status"},
    {"serve --max-mem", "serve --max-memory"},
    {"serve --log-format j", "serve --log-format json"},
    {"serve --log-level=e", "serve --log-level=error"},
    {"serve --config sett", "serve --config settings.toml"},
    {"status --js", "status --json"},
    {"completion z", "completion zsh"},
};

void ExpectTabCompletes(const Words& shell, const std::string& setup) {
  const Scratch scratch;
  scratch.Write("settings.toml", "");
  scratch.Write("script", OutputOf(Gradpool({"completion", shell[0]})));
  Terminal terminal(Words{"HOME=" + scratch / "", "HISTFILE="} + shell);
  terminal.Type("cd; " + setup + "source ./script; gradpool() { echo \"<$*>\" | tr '<>' '()'; }\n");
  for (const auto& [typed, completed] : kCompletions) {
    terminal.Type(std::string("gradpool ") + typed + "\t\n");
    terminal.Await(std::string("(") + completed);
  }
}

TEST(CompletionTest, WorksInBash) { ExpectTabCompletes({"bash", "--norc", "-i"}, ""); }

TEST(CompletionTest, WorksInZsh) {
  ExpectTabCompletes({"zsh", "-f", "-i"}, "autoload -U compinit; compinit -uD; ");
}

TEST(CompletionTest, WorksInFish) {
  const Scratch scratch;
  scratch.Write("settings.toml", "");
  scratch.Write("script", OutputOf(Gradpool({"completion", "fish"})));
  for (const auto& [typed, completed] : kCompletions) {
    const std::string offers =
        OutputOf({"HOME=" + scratch / "", "fish", "--no-config", "-c",
                  std::string("cd; source ./script; complete -C 'gradpool ") + typed + "'"});
    const Words words = absl::StrSplit(completed, ' ');
    EXPECT_THAT(offers, testing::StartsWith(words.back())) << typed;
  }
}

}  // namespace
}  // namespace gradpool::test
