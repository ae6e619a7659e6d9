#include "server/monitoring/description.h"

#include <type_traits>
#include <utility>

#include "base/version.h"
#include "server/cluster/follower.h"
#include "server/saving/checkpointer.h"

namespace gradpool::server {
namespace {

void AddObjects(const Host& host, ServerInfo& server) {
  if (host.follower) {
    for (const auto& [name, share] : host.follower->All()) {
      Store::Usage usage = share.engine->usage();
      server.models.push_back(
          {.name = name, .table_rows = std::move(usage.table_rows), .memory = usage.bytes});
    }
  }
  for (const auto& entry : host.registry.All()) {
    const auto describe = [&](const auto& object) {
      auto info = object->Info();
      info.name = entry.first;
      if constexpr (std::is_same_v<decltype(info), ModelInfo>) {
        server.models.push_back(std::move(info));
      } else {
        server.accumulators.push_back(std::move(info));
      }
    };
    std::visit(describe, entry.second);
  }
}

}  // namespace

ServerInfo DescribeShard(const Host& host) {
  const MemoryBudget::Usage usage = host.runtime.budget.usage();
  ServerInfo server = {.version = kVersion,
                       .memory_limit = usage.limit,
                       .memory_stored = usage.stored,
                       .memory_in_flight = usage.in_flight,
                       .shards = {{.memory_limit = usage.limit,
                                   .memory_stored = usage.stored,
                                   .memory_in_flight = usage.in_flight,
                                   .bytes_received = host.bytes_received,
                                   .bytes_sent = host.bytes_sent}},
                       .saves_checkpoints = !host.options.data_dir.empty()};
  AddObjects(host, server);
  if (host.checkpointer == nullptr) return server;
  Checkpointer::Report report = host.checkpointer->report();
  server.last_checkpoint = std::move(report.last);
  server.failed_checkpoints = report.failures;
  server.warnings = std::move(report.warnings);
  return server;
}

}  // namespace gradpool::server
