// Prometheus metrics. They are made at each scrape from the server's description of itself, so they
// cost a push nothing. Only metrics.cc sees prometheus-cpp.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "gradpool/results.h"
#include "gradpool/server.h"

namespace gradpool::server {

inline constexpr int kDefaultMetricsPort = 9741;

// Serves /metrics over HTTP, on threads of its own, until it is destroyed.
class MetricsEndpoint {
 public:
  // Describes this shard alone, which is then the one entry of `shards`. Thread-safe.
  using Describe = std::function<ServerInfo()>;

  // Listens on `options.metrics`. It has no authentication, so an address other than loopback needs
  // `options.insecure_metrics` or `options.insecure`.
  static absl::StatusOr<std::unique_ptr<MetricsEndpoint>> Start(const ServerOptions& options,
                                                                Describe describe);

  virtual ~MetricsEndpoint() = default;

  // With the port that was picked.
  virtual const std::string& address() const = 0;
};

}  // namespace gradpool::server
