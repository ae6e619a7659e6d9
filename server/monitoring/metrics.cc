#include "server/monitoring/metrics.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <algorithm>
#include <exception>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "base/status.h"
#include "base/text/characters.h"
#include "base/text/log_options.h"
#include "wire/network/address.h"

namespace gradpool::server {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

// Workers' names are unique by default, so those who are gone must not keep their series.
constexpr size_t kMostWorkers = 256;
constexpr size_t kMostDeparted = 16;
constexpr absl::Duration kDepartedFor = absl::Minutes(5);

class Scrape {
 public:
  // A name that ends in _total is a counter's, and any other a gauge's.
  template <typename Value>
  void Add(const std::string& name, const char* help, const Labels& labels, Value value) {
    prometheus::MetricFamily& family = families_[name];
    if (family.name.empty()) {
      using enum prometheus::MetricType;
      family = {"gradpool_" + name, help, name.ends_with("_total") ? Counter : Gauge};
    }
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.label = labels;
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
  }

  std::vector<prometheus::MetricFamily> Finish() && {
    std::vector<prometheus::MetricFamily> all;
    all.reserve(families_.size());
    for (auto& [name, family] : families_) all.push_back(std::move(family));
    return all;
  }

 private:
  std::map<std::string, prometheus::MetricFamily> families_;
};

Labels With(Labels labels, const char* label, const std::string& name) {
  labels.push_back({label, PlainOrQuoted(name)});
  return labels;
}

// Those with bad pushes, the latest of the lease holders, and the last few to have gone.
std::vector<WorkerInfo> WorkersToShow(std::vector<WorkerInfo> workers) {
  std::erase_if(workers, [](const WorkerInfo& worker) {
    return !worker.holds_lease && worker.last_heard > kDepartedFor;
  });
  std::ranges::sort(workers, {}, [](const WorkerInfo& worker) {
    return std::tuple(worker.outlying + worker.overflowing == 0, !worker.holds_lease,
                      worker.holds_lease ? -worker.lateness : worker.last_heard,
                      std::string_view(worker.name));
  });
  const size_t holders = std::ranges::count_if(workers, &WorkerInfo::holds_lease);
  workers.resize(std::min({workers.size(), holders + kMostDeparted, kMostWorkers}));
  return workers;
}

void AddWorker(const WorkerInfo& worker, const Labels& model, Scrape& scrape) {
  const Labels labels = With(model, "worker", worker.name);
  scrape.Add("worker_accepted_pushes_total", "Its pushes that counted", labels, worker.accepted);
  scrape.Add("worker_stale_pushes_total", "Its pushes that came too late", labels, worker.stale);
  scrape.Add("worker_outlying_pushes_total",
             "Its pushes that counted with a norm far above the rest's", labels, worker.outlying);
  scrape.Add("worker_overflowing_pushes_total", "Its pushes that were refused as too large", labels,
             worker.overflowing);
  scrape.Add("worker_holds_lease", "1 if steps wait for it", labels, worker.holds_lease);
  scrape.Add("worker_lateness_seconds", "How long after a step's first gradient its own comes",
             labels, absl::ToDoubleSeconds(worker.lateness));
  scrape.Add("worker_last_heard_seconds", "How long ago it was heard", labels,
             absl::ToDoubleSeconds(worker.last_heard));
}

void AddModel(const ModelInfo& model, const ServerInfo& server, bool leads, Scrape& scrape) {
  const Labels labels = With({}, "model", model.name);
  scrape.Add("model_memory_bytes", "Its stored state on this shard", labels, model.memory);
  for (const auto& [table, rows] : model.table_rows) {
    scrape.Add("table_rows", "Its rows on this shard", With(labels, "table", table), rows);
  }
  if (!leads) return;
  scrape.Add("model_step", "The global step", labels, model.step);
  scrape.Add("model_steps_per_second", "Its recent speed", labels, model.steps_per_second);
  scrape.Add("model_gradients", "Pushes in the current step", labels, model.num_accumulated);
  scrape.Add("model_waiting_calls", "Calls that wait for a step", labels, model.num_waiting);
  scrape.Add("model_accepted_pushes_total", "Pushes that counted", labels, model.accepted);
  scrape.Add("model_stale_pushes_total", "Pushes that came too late", labels, model.stale);
  scrape.Add("model_diverging", "1 if its gradients have grown far beyond what they were", labels,
             model.diverging);
  scrape.Add("model_workers", "Lease holders", labels,
             std::ranges::count_if(model.workers, &WorkerInfo::holds_lease));
  if (server.saves_checkpoints) {
    const auto& last = server.last_checkpoint;
    const int64_t saved = last && last->steps.contains(model.name) ? last->steps.at(model.name) : 0;
    scrape.Add("model_saved_step", "Its step in the last checkpoint, or 0", labels, saved);
  }
  for (const WorkerInfo& worker : WorkersToShow(model.workers)) AddWorker(worker, labels, scrape);
}

void AddAccumulator(const AccumulatorInfo& info, Scrape& scrape) {
  const Labels labels = With({}, "accumulator", info.name);
  scrape.Add("accumulator_step", "The global step", labels, info.global_step);
  scrape.Add("accumulator_gradients", "Gradients in the sum", labels, info.num_accumulated);
  scrape.Add("accumulator_waiting_takes", "Takes in the queue", labels, info.num_waiting);
  scrape.Add("accumulator_accepted_total", "Gradients that counted", labels, info.accepted);
  scrape.Add("accumulator_stale_total", "Gradients that came too late", labels, info.stale);
}

void AddServer(const ServerInfo& server, int index, Scrape& scrape) {
  const ShardInfo& shard = server.shards.front();
  scrape.Add("build_info", "Always 1",
             {{"version", server.version}, {"shard", std::to_string(index)}}, 1);
  scrape.Add("memory_limit_bytes", "This shard's --max-memory", {}, shard.memory_limit);
  scrape.Add("memory_stored_bytes", "Stored state", {}, shard.memory_stored);
  scrape.Add("memory_in_flight_bytes", "Data in flight", {}, shard.memory_in_flight);
  scrape.Add("received_bytes_total", "Tensors from clients", {}, shard.bytes_received);
  scrape.Add("sent_bytes_total", "Tensors to clients", {}, shard.bytes_sent);
  scrape.Add("warnings", "How many gradpool status shows of the daemon", {},
             server.warnings.size());
  if (server.uses_etcd) {
    const bool is_primary = shard.problem.empty();
    scrape.Add("primary", "1 if it is its shard's primary", {}, is_primary);
    if (!is_primary) return;
    scrape.Add("standby_ready", "1 if a standby could take over from it", {},
               shard.standby && shard.standby->ready);
  }
  if (index != 0 || !server.saves_checkpoints) return;
  scrape.Add("checkpoint_failures_total", "Checkpoints that could not be written", {},
             server.failed_checkpoints);
  if (server.last_checkpoint) {
    scrape.Add("checkpoint_age_seconds", "Of the last one written or restored", {},
               absl::ToDoubleSeconds(server.last_checkpoint->age));
  }
}

class Collector final : public prometheus::Collectable {
 public:
  Collector(MetricsEndpoint::Describe describe, int shard)
      : describe_(std::move(describe)), shard_(shard) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    const ServerInfo server = describe_();
    Scrape scrape;
    AddServer(server, shard_, scrape);
    for (const ModelInfo& model : server.models) AddModel(model, server, shard_ == 0, scrape);
    for (const AccumulatorInfo& info : server.accumulators) AddAccumulator(info, scrape);
    return std::move(scrape).Finish();
  }

 private:
  const MetricsEndpoint::Describe describe_;
  const int shard_;
};

class HttpEndpoint final : public MetricsEndpoint {
 public:
  // Throws if it cannot listen.
  HttpEndpoint(wire::Address address, std::shared_ptr<Collector> collector)
      : collector_(std::move(collector)),
        // The timeout keeps a client that says nothing from holding a thread for long.
        exposer_(std::vector<std::string>{"listening_ports", address.ToString(), "num_threads", "4",
                                          "request_timeout_ms", "5000"}) {
    exposer_.RegisterCollectable(collector_);
    address.port = exposer_.GetListeningPorts().at(0);
    address_ = address.ToString();
  }

  const std::string& address() const override { return address_; }

 private:
  const std::shared_ptr<Collector> collector_;
  prometheus::Exposer exposer_;
  std::string address_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsEndpoint>> MetricsEndpoint::Start(
    const ServerOptions& options, Describe describe) {
  absl::StatusOr<wire::Address> address = wire::Address::Parse(options.metrics);
  if (!address.ok()) return WithContext(address.status(), "--metrics");
  if (address->port == wire::kDefaultPort &&
      !absl::StrContains(options.metrics, std::to_string(wire::kDefaultPort))) {
    address->port = kDefaultMetricsPort;
  }
  if (!address->IsLoopback() && !options.insecure && !options.insecure_metrics) {
    return InvalidArgument(
        "--metrics %s is not a loopback address, and metrics have neither TLS nor a token: anyone "
        "who can reach it could read the names and progress of models and workers. Pass "
        "--insecure-metrics if that is acceptable",
        address->ToString());
  }
  std::unique_ptr<MetricsEndpoint> endpoint;
  try {
    endpoint = std::make_unique<HttpEndpoint>(
        *address, std::make_shared<Collector>(std::move(describe), options.shard));
  } catch (const std::exception&) {
    return FailedPrecondition(
        "cannot serve --metrics on %s: the port is already in use or reserved, or the host is not "
        "this machine%s",
        address->ToString(),
        absl::StrContains(address->host, ':') ? ", or civetweb was built without IPv6" : "");
  }
  const std::string message = "metrics are at http://" + endpoint->address() + "/metrics";
  address->port == 0 ? Announce(message) : Log(LogLevel::kInfo, message);
  return endpoint;
}

}  // namespace gradpool::server
