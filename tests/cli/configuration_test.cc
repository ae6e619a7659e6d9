// Flags from variables and files, and the log.
#include <csignal>
#include <nlohmann/json.hpp>

#include "absl/strings/str_split.h"
#include "base/system/machine.h"
#include "base/system/text_file.h"
#include "base/text/log_options.h"
#include "cli/commands/commands.h"
#include "cli/commands/server_flags.h"
#include "cli/parsing/config_file.h"
#include "tests/cli/command.h"

namespace gradpool::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

uint64_t MebibytesOf(const Served& served) {
  return Must(ConnectAs(served.address).Info()).memory_limit >> 20;
}

TEST(ConfigurationTest, AFlagBeatsAVariableWhichBeatsTheFile) {
  const Scratch scratch;
  const std::string file = scratch.Write("a.toml", "max-memory = '16 MiB'");
  const std::string config = "GRADPOOL_CONFIG=" + file;
  EXPECT_EQ(MebibytesOf(Served({"--config", file})), 16U);
  EXPECT_EQ(MebibytesOf(Served({}, {config, "GRADPOOL_MAX_MEMORY="})), 16U);
  EXPECT_EQ(MebibytesOf(Served({}, {config, "GRADPOOL_MAX_MEMORY=32m\r\n"})), 32U);
  EXPECT_EQ(MebibytesOf(Served({"--max-memory=48M"}, {config, "GRADPOOL_MAX_MEMORY=32m"})), 48U);
}

TEST(ConfigurationTest, TheDefaultMemoryIsAShareOfTheLowestCgroupLimit) {
  const Scratch root;
  for (const char* folder : {"proc/self", "sys/fs/cgroup/pod/job", "sys/fs/cgroup/memory/old"})
    std::filesystem::create_directories(root / folder);
  root.Write("sys/fs/cgroup/pod/memory.max", "3000\n");
  root.Write("sys/fs/cgroup/pod/job/memory.max", "max\n");
  root.Write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "2000\n");
  const auto usable_in = [&](const std::string& groups) {
    root.Write("proc/self/cgroup", groups);
    return UsableMemory(root.path());
  };

  EXPECT_EQ(usable_in("0::/pod/job\n"), 3000U);
  EXPECT_EQ(usable_in("5:cpu:/pod\n4:memory:/old\n"), 2000U);
  EXPECT_GT(usable_in("0::/\n"), 1U << 28);
  EXPECT_NEAR(MebibytesOf(Served()), 0.8 * (UsableMemory() >> 20), 2);
}

TEST(ConfigurationTest, TheCoresAreThoseOfTheLowestCgroupQuota) {
  const Scratch root;
  for (const char* folder : {"proc/self", "sys/fs/cgroup/pod/job", "sys/fs/cgroup/cpu/old"})
    std::filesystem::create_directories(root / folder);
  root.Write("sys/fs/cgroup/cpu.max", "100000000 100000\n");
  root.Write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  root.Write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root.Write("sys/fs/cgroup/cpu/old/cpu.cfs_quota_us", "100000\n");
  root.Write("sys/fs/cgroup/cpu/old/cpu.cfs_period_us", "100000\n");
  const auto cores_in = [&](const std::string& groups) {
    root.Write("proc/self/cgroup", groups);
    return UsableCores(root.path());
  };
  const int allowed = cores_in("");

  EXPECT_EQ(cores_in("0::/pod/job\n"), 1);
  EXPECT_EQ(cores_in("5:cpuacct,cpu:/old\n"), 1);
  EXPECT_EQ(cores_in("5:cpu:/\n4:cpuset:/old\n"), allowed);
  EXPECT_EQ(cores_in("0::/\n"), std::min(allowed, 1000));
}

TEST(ConfigurationTest, EachKeyReachesItsOption) {
  const Scratch scratch;
  const std::string file = scratch.Write("a.toml",
                                         "\xEF\xBB\xBF"
                                         "listen = '[::1]:7'\r\n"
                                         R"(
      data_dir = "saved"
      checkpoint-every = "Never"
      keep-checkpoints = 5
      shards = ["a", "[::1]:2"]
      shard = 1
      tls-cert = "/cert"
      tls-key = "/key"
      tls-client-ca = "/client-ca"
      tls-ca = "/ca"
      token-file = "/for-others"
      read-token-file = "/read-token"
      insecure = true
      insecure-metrics = true
      no-shared-memory = true
      max-memory = 1_000_000
      max-objects = 6
      max-waiters = "7"
      max-workers = 8
      stall-timeout = 1.5
      notice-every = "2 min"
      metrics = 9000
      timeline = "/timeline"
      json = true
      [serve]
      token-file = "/token"
      [run]
      listen = "elsewhere")");
  cli::ServerFlags values;
  const ServerOptions& options = values.server;
  cli::Command serve = {.name = "serve"};
  cli::AddServerFlags(serve, values, "none");

  const cli::GivenByFlag given = Must(cli::ReadConfigFile(file, serve, cli::AllCommands()));
  for (const cli::Flag& flag : serve.flags) {
    if (given.contains(flag.name)) Must(flag.read(given.at(flag.name).text));
  }

  EXPECT_EQ((Words{options.listen, options.data_dir, options.tls_cert, options.tls_key,
                   options.tls_client_ca, options.tls_ca, options.token_file,
                   options.read_token_file, options.metrics, options.timeline}),
            (Words{"[::1]:7", scratch / "saved", "/cert", "/key", "/client-ca", "/ca", "/token",
                   "/read-token", "9000", "/timeline"}));
  EXPECT_EQ((std::vector<int64_t>{options.keep_checkpoints, options.shard, options.max_objects,
                                  options.max_waiters, options.max_workers}),
            (std::vector<int64_t>{5, 1, 6, 7, 8}));
  EXPECT_EQ(options.shards, (Words{"a", "[::1]:2"}));
  EXPECT_EQ(options.max_memory, 1'000'000U);
  EXPECT_EQ(options.checkpoint_every, absl::InfiniteDuration());
  EXPECT_EQ(options.stall_timeout, absl::Seconds(1.5));
  EXPECT_EQ(options.notice_every, absl::Minutes(2));
  EXPECT_TRUE(options.insecure);
  EXPECT_TRUE(options.insecure_metrics);
  EXPECT_FALSE(options.shared_memory);
}

TEST(ConfigurationTest, AFaultInTheFileIsNamedWithItsLine) {
  const std::pair<std::string, const char*> kCases[] = {
      {"\nmax_memroy = 1",
       "a.toml, line 2: there is no key \"max_memroy\"; did you mean max-memory?"},
      {"[server]\nlisten = 'a'", "\"server\" is none; did you mean serve?"},
      {"[status]\nlisten = 'a'", "line 2: there is no key \"listen\""},
      {"max-memory = 8GiB", "line 1 is not TOML"},
      {"max-memory = 'lots'", "line 1: max-memory: \"lots\" is not a size"},
      {"max-memory = [1]", "takes one string"},
      {"max-memory = 1\nmax_memory = 2", "twice"},
      {"insecure = 'perhaps'", "neither true nor false"},
      {std::string("\xFF\xFEi\0", 4), "save it as UTF-8"},
  };
  const Scratch scratch;
  for (const auto& [text, words] : kCases) {
    const Outcome outcome =
        RunToEnd(Gradpool({"serve", "--listen", ":0", "--config", scratch.Write("a.toml", text)}));
    EXPECT_EQ(outcome.status, 2) << text;
    EXPECT_THAT(outcome.text, HasSubstr(words));
  }
}

TEST(ConfigurationTest, ABadVariableIsNamed) {
  const Outcome outcome =
      RunToEnd(Words{"GRADPOOL_SHARD=first"} + Gradpool({"serve", "--listen", ":0"}));
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.text, HasSubstr("GRADPOOL_SHARD: \"first\" is not a whole number"));
}

TEST(ConfigurationTest, OnlyAVariableThatLooksMisspeltGetsAWarning) {
  const Served served({}, {"GRADPOOL_MAX_MEMROY=1g", "GRADPOOL_PORT=tcp://a:7411",
                           "GRADPOOL_SERVICE_HOST=a", "GRADPOOL_METRICS_PORT=tcp://a:9741",
                           "GRADPOOL_0_PORT=tcp://a:1", "GRADPOOL_SHARD_0_PORT=tcp://a:1",
                           "GRADPOOL_ADDRESS=a", "GRADPOOL_TOKEN=", "GRADPOOL_SEED=1"});
  const Words warnings = absl::StrSplit(served.log(), "warning");
  ASSERT_EQ(warnings.size(), 2U) << served.log();
  EXPECT_THAT(warnings[1], HasSubstr("MAX_MEMROY is ignored; did you mean GRADPOOL_MAX_MEMORY?"));
}

TEST(ConfigurationTest, TheAddressOfACommandComesFromTheFileToo) {
  const Scratch scratch;
  const LocalServer server;
  const std::string file = scratch.Write("a.toml", "address = '" + server.address() + "'");
  EXPECT_THAT(OutputOf(Words{"GRADPOOL_ADDRESS="} + Gradpool({"status", "--config", file})),
              HasSubstr(server.address()));
}

TEST(TextFileTest, ReadsTheSameHoweverItWasSaved) {
  const Scratch scratch;
  for (const char* text : {"a\nb", "a\nb\n", "a\r\nb\r\n", "\xEF\xBB\xBF\x61\nb \n\n"}) {
    EXPECT_EQ(Must(ReadTextFile(scratch.Write("file", text))), "a\nb");
  }
  const auto kFailed = absl::StatusCode::kFailedPrecondition;
  EXPECT_TRUE(Fails(ReadTextFile(scratch / "none"), kFailed, {"/none", "No such file"}));
  EXPECT_TRUE(Fails(ReadTextFile(scratch / ""), kFailed, {"Is a directory"}));
  EXPECT_TRUE(
      Fails(ReadTextFile(scratch.Write("big", std::string(2 << 20, 'a'))), kFailed, {"1 MiB"}));
}

TEST(LogTest, IsQuietWhenAllIsWell) {
  const Scratch scratch;
  Served served({"--data-dir", scratch / "saved"});
  const Model model = Must(ConnectAs(served.address).OpenModel("net", ScalarModel()));
  Must(model.Step(ScalarGradient(1), 0));
  served.process.Signal(SIGTERM);
  EXPECT_EQ(served.process.Wait(), 0);
  EXPECT_THAT(served.log(),
              testing::MatchesRegex("[^ ]+ gradpool info: checkpoints are saved in [^\n]+\n"));
}

TEST(LogTest, SaysThatNothingIsSavedUnlessOnlyErrorsAreWanted) {
  EXPECT_THAT(Served().log(), HasSubstr("nothing is saved"));
  EXPECT_EQ(Served({"--log-level", "error"}).log(), "");
}

TEST(LogTest, SaysThatTheClientsTokenDoesNotLockTheDaemon) {
  const Scratch scratch;
  const Words variable = {"GRADPOOL_TOKEN=s3cret"};
  const std::string log = Served({}, variable).log();
  EXPECT_THAT(log, HasSubstr("GRADPOOL_TOKEN is only for clients"));
  EXPECT_THAT(log, testing::Not(HasSubstr("s3cret")));
  EXPECT_THAT(Served({"--token-file", scratch.Write("token", "s3cret")}, variable).log(),
              testing::Not(HasSubstr("GRADPOOL_TOKEN")));
}

TEST(LogTest, ReportsTheFirstRefusedCallAndShowsNoToken) {
  const Scratch scratch;
  const Served served({"--token-file", scratch.Write("token", "right-s3cret"), "--log-level=info"});
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(Connect(served.address, {.token = "wrong-s3cret"}).ok());
  Must(Connect(served.address, {.token = "right-s3cret"}));

  const Words parts = absl::StrSplit(served.log(), "refused a call");
  ASSERT_EQ(parts.size(), 2U) << served.log();
  EXPECT_THAT(parts[1], HasSubstr("the token is wrong"));
  EXPECT_THAT(served.log(), Not(HasSubstr("s3cret")));
}

TEST(LogTest, ShowsNoTokenThatWasGivenAsTheNameOfItsFile) {
  const Scratch scratch;
  const std::string file = scratch.Write("a.toml", "token-file = 's3cret'");
  EXPECT_THAT(RunToEnd(Gradpool({"serve", "--listen", ":0", "--config", file})).text,
              AllOf(HasSubstr("a token file in " + scratch.path()), Not(HasSubstr("s3cret"))));
}

TEST(LogTest, EveryLineIsJsonAndSoAreThoseOfGrpc) {
  const Served served({"--log-format", "json", "--log-level", "info"}, {"GRPC_VERBOSITY=debug"});
  const Outcome second =
      RunToEnd(Gradpool({"serve", "--listen", served.address, "--log-format", "json"}));
  Words lines = absl::StrSplit(served.log(), '\n');
  lines.pop_back();  // It may be under way.
  std::string messages;
  for (const std::string& line : lines) messages += nlohmann::json::parse(line).at("message");
  EXPECT_THAT(messages, AllOf(HasSubstr("gRPC: "), HasSubstr("nothing is saved")));
  EXPECT_EQ(nlohmann::json::parse(second.text).at("level"), "error");
}

TEST(LogTest, AMessageStaysOneLineOfText) {
  const auto logged = [](LogFormat format) {
    ConfigureLog({.format = format});
    testing::internal::CaptureStderr();
    Log(LogLevel::kInfo, "hidden");
    Log(LogLevel::kWarning, kNastyName + " {} %v \xff");
    ConfigureLog({});
    return testing::internal::GetCapturedStderr();
  };
  EXPECT_THAT(logged(LogFormat::kText),
              AllOf(testing::EndsWith(R"(Z gradpool warning: a\x1b[2J\x0a"}\\u202ez {} %v \xff)"
                                      "\n"),
                    Not(HasSubstr("hidden"))));
  const std::string json = logged(LogFormat::kJson);
  EXPECT_THAT(json, testing::MatchesRegex("[ -~]*\n"));
  EXPECT_EQ(nlohmann::json::parse(json).at("message"), kNastyName + " {} %v \xEF\xBF\xBD");
}

}  // namespace
}  // namespace gradpool::test
