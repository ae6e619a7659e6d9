#include "server/monitoring/description.h"

#include <type_traits>
#include <utility>

#include "base/version.h"
#include "server/failover/member.h"
#include "server/saving/checkpointer.h"
#include "server/saving/filer.h"
#include "wire/messages/messages.h"

namespace gradpool::server {
namespace {

void AddObjects(const Daemon& daemon, ServerInfo& server) {
  for (const auto& entry : daemon.registry.All()) {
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

ServerInfo DescribeShard(const Daemon& daemon) {
  const MemoryBudget::Usage usage = daemon.runtime.budget.usage();
  ServerInfo server = {.version = kVersion,
                       .memory_limit = usage.limit,
                       .memory_stored = usage.stored,
                       .memory_in_flight = usage.in_flight,
                       .shards = {{.memory_limit = usage.limit,
                                   .memory_stored = usage.stored,
                                   .memory_in_flight = usage.in_flight,
                                   .bytes_received = daemon.bytes_received,
                                   .bytes_sent = daemon.bytes_sent}},
                       .saves_checkpoints = !daemon.options.data_dir.empty()};
  AddObjects(daemon, server);
  if (daemon.member != nullptr) {
    const auto standing = daemon.member->standing();
    server.uses_etcd = true;
    server.warnings = standing->warnings;
    ShardInfo& own = server.shards.front();
    if (!daemon.member->is_primary()) {
      own.problem = std::string(failover::NotThePrimary().message());
      return server;
    }
    for (const std::string& warning : {standing->delay, daemon.filer->warning()}) {
      if (!warning.empty()) server.warnings.push_back(warning);
    }
    if (daemon.shard.index < std::ssize(standing->shards))
      own.standby = wire::DecodeStandby(standing->shards[daemon.shard.index]);
  }
  if (daemon.checkpointer == nullptr) return server;
  Checkpointer::Report report = daemon.checkpointer->report();
  server.last_checkpoint = std::move(report.last);
  server.failed_checkpoints = report.failures;
  server.warnings.insert(server.warnings.end(), report.warnings.begin(), report.warnings.end());
  return server;
}

}  // namespace gradpool::server
