// --metrics, as curl and a real Prometheus see it.
#include "server/monitoring/metrics.h"

#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "tests/cli/command.h"
#include "tests/support/ports.h"

namespace gradpool::test {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

const std::string kRules = GRADPOOL_SOURCE "/deploy/prometheus/alerts.yml";
const Words kWithPrometheus = {GRADPOOL_SOURCE "/scripts/with-prometheus.sh"};

std::string Scrape(const std::string& address) {
  return OutputOf({"curl", "-gsSf", "--noproxy", "*", "http://" + address + "/metrics"});
}

// What comes between the first `before` in `text` and the next of the characters in `ends`.
std::string After(const std::string& text, const std::string& before, const char* ends) {
  const std::string rest = text.substr(text.find(before) + before.size());
  return rest.substr(0, rest.find_first_of(ends));
}

// The words that begin with "gradpool_".
std::set<std::string> MetricsIn(const std::string& text) {
  std::set<std::string> names;
  for (const std::string& word : Words(absl::StrSplit(text, absl::ByAnyChar(" \n{}[]()")))) {
    if (word.starts_with("gradpool_")) names.insert(word);
  }
  return names;
}

// A daemon with one of each thing that has metrics.
class MetricsTest : public testing::Test {
 protected:
  MetricsTest() {
    ModelSpec spec = ScalarModel();
    spec.tables["user"] = {.dim = 2};
    const Model model = Must(client_.OpenModel("net", spec));
    Must(model.Lookup({{"user", Ids({4, 5})}}));
    for (const int step : {0, 1, 2, 0}) Must(model.Step(ScalarGradient(1), step));
    Must(Must(client_.OpenAccumulator("g")).Apply(Floats({1}), 0));
    Must(client_.Checkpoint());
  }

  const Scratch scratch_;
  const Served served_{{"--metrics", ":0", "--max-memory", "64m", "--data-dir", scratch_ / "data"}};
  const std::string metrics_ = After(served_.log(), "metrics are at http://", "/");
  const Client client_ = ConnectAs(served_.address, kNastyName);
};

TEST_F(MetricsTest, HaveTheValuesOfTheJob) {
  const Words lines = absl::StrSplit(Scrape(metrics_), '\n');
  EXPECT_THAT(lines, testing::IsSupersetOf({
                         "# TYPE gradpool_model_step gauge",
                         "# TYPE gradpool_model_stale_pushes_total counter",
                         "gradpool_memory_limit_bytes 67108864",
                         "gradpool_checkpoint_failures_total 0",
                         R"(gradpool_model_step{model="net"} 3)",
                         R"(gradpool_model_saved_step{model="net"} 3)",
                         R"(gradpool_model_accepted_pushes_total{model="net"} 3)",
                         R"(gradpool_model_stale_pushes_total{model="net"} 1)",
                         R"(gradpool_table_rows{model="net",table="user"} 2)",
                         R"(gradpool_accumulator_gradients{accumulator="g"} 1)",
                     }));
  EXPECT_THAT(lines, testing::Each(testing::MatchesRegex("[ -~]*")));
}

TEST_F(MetricsTest, AreAllThatTheAlertsUseAndAllInTheManual) {
  const Ports ports(2);
  const std::string url = "http://" + ports.addresses()[0];
  const Process etcd = Start({"sh", "-c", R"(exec "$@" 2>"$0")", scratch_ / "etcd.log", "etcd",
                              "--data-dir=" + scratch_ / "etcd", "--listen-client-urls=" + url,
                              "--advertise-client-urls=" + url,
                              "--listen-peer-urls=http://" + ports.addresses()[1]});
  const Served primary(
      {"--metrics", ":0", "--in-memory", "--etcd", ports.addresses()[0], "--cluster", "job"});
  const std::string of_primary = After(primary.log(), "metrics are at http://", "/");
  WaitUntil("it is the primary",
            [&] { return absl::StrContains(Scrape(of_primary), "gradpool_standby_ready"); });

  const std::set<std::string> served = MetricsIn(Scrape(metrics_) + Scrape(of_primary));
  const std::set<std::string> used = MetricsIn(ReadFile(kRules));
  EXPECT_THAT(used, testing::Contains("gradpool_model_step"));
  EXPECT_THAT(served, testing::IsSupersetOf(used));
  const std::string manual = ReadFile(GRADPOOL_SOURCE "/docs/operations.md");
  for (const std::string& name : served) {
    EXPECT_TRUE(absl::StrContains(manual, "`" + After(name, "gradpool_", "") + "`")) << name;
  }
}

TEST_F(MetricsTest, AreScrapedByPrometheus) {
  const std::string scraped = scratch_.Write("scraped", Scrape(metrics_));
  OutputOf(kWithPrometheus + Words{"sh", "-c", R"(promtool check metrics <"$0")", scraped});

  const json config = {
      {"global", {{"scrape_interval", "200ms"}}},
      {"rule_files", {kRules}},
      {"scrape_configs",
       {{{"job_name", "gradpool"}, {"static_configs", {{{"targets", {metrics_}}}}}}}}};
  Process prometheus =
      Start(kWithPrometheus + Words{"prometheus", "--web.listen-address=127.0.0.1:0",
                                    "--config.file=" + scratch_.Write("config.yml", config.dump()),
                                    "--storage.tsdb.path=" + scratch_ / "series"});
  std::string line;
  while (!absl::StrContains(line, "Listening on")) line = prometheus.ReadLine().value();
  const std::string api = "http://" + After(line, "address=", " ") + "/api/v1/query";

  json series;
  WaitUntil("Prometheus has scraped", [&] {
    absl::SleepFor(absl::Milliseconds(100));  // Each question starts a process.
    const Outcome asked = RunToEnd({"curl", "-sf", "--noproxy", "*", api, "-d",
                                    "query=gradpool_worker_accepted_pushes_total"});
    if (asked.status == 0) series = json::parse(asked.text).at("data").at("result");
    return !series.empty();
  });
  EXPECT_EQ(series[0].at("metric").at("worker"), kNastyNameShown);
  EXPECT_EQ(series[0].at("value").at(1), "3");
}

TEST(AlertsTest, PassPromtoolsCheckAndTheirOwnTests) {
  EXPECT_THAT(OutputOf(kWithPrometheus + Words{"promtool", "check", "rules", kRules}),
              HasSubstr("SUCCESS"));
  EXPECT_THAT(
      OutputOf(kWithPrometheus + Words{"promtool", "test", "rules",
                                       GRADPOOL_SOURCE "/deploy/prometheus/alerts_test.yml"}),
      HasSubstr("SUCCESS"));
}

TEST(MetricsAddressTest, MustBeFreeAndOnLoopback) {
  Server first = Must(Server::Start({.metrics = "127.0.0.1:0"}));
  const std::string address = first.metrics_address();
  EXPECT_THAT(Scrape(address), HasSubstr("gradpool_build_info"));
  EXPECT_TRUE(Fails(Server::Start({.metrics = address}), absl::StatusCode::kFailedPrecondition,
                    {"--metrics", address, "in use"}));
  EXPECT_TRUE(Fails(Server::Start({.metrics = "0.0.0.0:0"}), absl::StatusCode::kInvalidArgument,
                    {"--metrics", "--insecure-metrics"}));
  EXPECT_THAT(Must(Server::Start({.metrics = "0.0.0.0:0", .insecure_metrics = true})).address(),
              HasSubstr("127.0.0.1"));
  EXPECT_TRUE(Fails(Server::Start({.listen = "0.0.0.0:0", .insecure_metrics = true}),
                    absl::StatusCode::kInvalidArgument, {"needs TLS"}));
  first.Close();
  EXPECT_EQ(Must(Server::Start({.metrics = address})).metrics_address(), address);
  EXPECT_EQ(Must(Server::Start()).metrics_address(), "");
}

TEST(MetricsSeriesTest, OfAFollowerAreItsShareAlone) {
  const Ports ports(2);
  const Words& shards = ports.addresses();
  const Server leader = Must(Server::Start({.listen = shards[0], .shards = shards}));
  const Server follower =
      Must(Server::Start({.listen = shards[1], .shards = shards, .shard = 1, .metrics = ":0"}));
  Must(ConnectAs(leader.address()).OpenModel("net", ScalarModel()));
  std::string text;
  WaitUntil("the follower has heard of the model", [&] {
    text = Scrape(follower.metrics_address());
    return absl::StrContains(text, R"(gradpool_model_memory_bytes{model="net"})");
  });
  EXPECT_THAT(text, AllOf(HasSubstr(R"(shard="1")"), Not(HasSubstr("gradpool_model_step"))));
}

TEST(MetricsSeriesTest, OfWorkersAreBoundedAndKeepTheLatest) {
  ServerInfo info = {.models = {{.name = "busy"}, {.name = "churned"}, {.name = "left"}},
                     .shards = {{}}};
  for (int i = 0; i < 1000; ++i) {
    const std::string name = absl::StrCat("w", i);
    info.models[0].workers.push_back(
        {.name = name, .holds_lease = true, .lateness = absl::Seconds(i)});
    info.models[1].workers.push_back(
        {.name = name, .holds_lease = i == 500, .last_heard = absl::Milliseconds(i)});
    info.models[2].workers.push_back({.name = name, .last_heard = absl::Hours(1)});
  }
  const auto endpoint =
      Must(server::MetricsEndpoint::Start({.metrics = ":0"}, [&] { return info; }));
  const std::string text = Scrape(endpoint->address());

  const auto count = [&](const std::string& model) {
    return Words(absl::StrSplit(text, "gradpool_worker_holds_lease{model=\"" + model)).size() - 1;
  };
  EXPECT_EQ(count("busy"), 256U);
  EXPECT_EQ(count("churned"), 17U);
  EXPECT_EQ(count("left"), 0U);
  EXPECT_THAT(
      text, AllOf(HasSubstr(R"("busy",worker="w999")"), Not(HasSubstr(R"("busy",worker="w0")")),
                  HasSubstr(R"("churned",worker="w500")"), HasSubstr(R"("churned",worker="w0")")));
}

}  // namespace
}  // namespace gradpool::test
