#include "cli/display/status_text.h"

#include <algorithm>
#include <string_view>
#include <tuple>

#include "absl/strings/str_format.h"
#include "base/text/characters.h"
#include "base/text/text.h"
#include "cli/display/table.h"

namespace gradpool::cli {
namespace {

using std::to_string;

std::string Rate(double rate) {
  return rate >= 100 ? absl::StrFormat("%.0f", rate) : absl::StrFormat("%.3g", rate);
}

std::string DescribeCheckpoints(const ServerInfo& server) {
  if (!server.saves_checkpoints) return "none, since there is no --data-dir";
  std::string text = "none yet";
  if (const std::optional<CheckpointInfo>& last = server.last_checkpoint) {
    text = absl::StrFormat("number %d%s, %s ago", last->number,
                           last->tag.empty() ? "" : " tagged " + Quote(last->tag), Span(last->age));
  }
  if (server.failed_checkpoints > 0) {
    absl::StrAppendFormat(&text, "; %d failed", server.failed_checkpoints);
  }
  return text;
}

void AddShards(const std::vector<ShardInfo>& shards, Lines& lines) {
  std::vector<Row> rows = {
      {"SHARD", "ADDRESS", "STATE", "STORED", "IN FLIGHT", "LIMIT", "RECEIVED", "SENT"}};
  Lines problems;
  for (size_t i = 0; i < shards.size(); ++i) {
    const ShardInfo& shard = shards[i];
    Row& row = rows.emplace_back(
        Row{to_string(i), Printable(shard.address), shard.problem.empty() ? "up" : "DOWN"});
    if (!shard.problem.empty()) {
      problems.push_back(absl::StrFormat("shard %d is down: %s", i, Printable(shard.problem)));
      continue;
    }
    for (const uint64_t bytes : {shard.memory_stored, shard.memory_in_flight, shard.memory_limit,
                                 shard.bytes_received, shard.bytes_sent}) {
      row.push_back(FormatBytes(bytes));
    }
  }
  lines.emplace_back();
  AddTable(rows, "lllrrrrr", "", lines);
  lines.insert(lines.end(), problems.begin(), problems.end());
}

void AddModels(const ServerInfo& server, Lines& lines) {
  std::vector<Row> rows = {{"MODEL", "STEP", "STEPS/S", "ACCEPTED", "STALE", "MEMORY", "SAVED"}};
  const std::optional<CheckpointInfo>& last = server.last_checkpoint;
  for (const ModelInfo& model : server.models) {
    const bool is_saved = last && last->steps.contains(model.name);
    rows.push_back(
        {Name(model.name), to_string(model.step), Rate(model.steps_per_second),
         to_string(model.accepted), to_string(model.stale), FormatBytes(model.memory),
         is_saved ? absl::StrFormat("step %d, %s ago", last->steps.at(model.name), Span(last->age))
                  : "never"});
  }
  lines.emplace_back();
  AddTable(rows, "lrrrrrl", "", lines);
}

bool IsAwaited(const WorkerInfo& worker) { return worker.holds_lease && !worker.pushed; }

void AddWorkers(std::vector<WorkerInfo> workers, size_t most, Lines& lines) {
  const size_t hidden = workers.size() - std::min(most, workers.size());
  if (hidden > 0) {
    std::ranges::sort(workers, {}, [](const WorkerInfo& worker) {
      return std::tuple(!IsAwaited(worker), !worker.holds_lease, -worker.lateness,
                        std::string_view(worker.name));
    });
    workers.resize(most);
    // So that a worker keeps its line from one update to the next.
    std::ranges::sort(workers, {}, &WorkerInfo::name);
  }
  std::vector<Row> rows = {{"WORKER", "STATE", "ACCEPTED", "STALE", "LATENESS", "LAST HEARD"}};
  for (const WorkerInfo& worker : workers) {
    const char* state = worker.pushed ? "pushed" : IsAwaited(worker) ? "awaited" : "no lease";
    rows.push_back({Name(worker.name), state, to_string(worker.accepted), to_string(worker.stale),
                    Span(worker.lateness), Span(worker.last_heard) + " ago"});
  }
  if (!workers.empty()) AddTable(rows, "llrrrr", "  ", lines);
  if (hidden > 0) lines.push_back(absl::StrFormat("  and %d more workers", hidden));
}

void AddDetails(const ModelInfo& model, size_t most_workers, Lines& lines) {
  lines.emplace_back();
  lines.push_back(absl::StrFormat("%s: %s", Name(model.name), Printable(model.waiting_for)));
  for (const std::string& warning : model.warnings) {
    lines.push_back("  warning: " + Printable(warning));
  }
  for (const auto& [name, rows] : model.table_rows) {
    lines.push_back(absl::StrFormat("  table %s has %d rows", Name(name), rows));
  }
  for (const auto& [name, epochs] : model.epochs) {
    lines.push_back(absl::StrFormat("  epochs of %s: %d finished, %d in progress", Name(name),
                                    epochs.finished, epochs.unfinished));
  }
  AddWorkers(model.workers, most_workers, lines);
}

void AddStandbys(const std::vector<ShardInfo>& shards, Lines& lines) {
  std::vector<Row> rows = {{"SHARD", "STANDBY", "STATE"}};
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::optional<StandbyInfo>& standby = shards[i].standby;
    rows.push_back(standby ? Row{to_string(i), Printable(standby->address),
                                 standby->ready ? "ready" : "catching up"}
                           : Row{to_string(i), "none"});
  }
  lines.emplace_back();
  AddTable(rows, "lll", "", lines);
}

void AddAccumulators(const std::vector<AccumulatorInfo>& accumulators, Lines& lines) {
  std::vector<Row> rows = {
      {"ACCUMULATOR", "TYPE", "STEP", "GRADIENTS", "TAKES WAITING", "ACCEPTED", "STALE"}};
  for (const AccumulatorInfo& info : accumulators) {
    rows.push_back({Name(info.name),
                    absl::StrFormat("%s%s %s", info.sparse ? "sparse " : "",
                                    DTypeName(info.spec.dtype), ToString(info.spec.shape)),
                    to_string(info.global_step), to_string(info.num_accumulated),
                    to_string(info.num_waiting), to_string(info.accepted), to_string(info.stale)});
  }
  lines.emplace_back();
  AddTable(rows, "llrrrrr", "", lines);
}

}  // namespace

std::vector<std::string> StatusLines(const std::string& address, const ServerInfo& server,
                                     size_t most_workers) {
  Lines lines = {absl::StrFormat("gradpool %s at %s", Printable(server.version), address),
                 absl::StrFormat(
                     "memory: %s stored and %s in flight, of %s", FormatBytes(server.memory_stored),
                     FormatBytes(server.memory_in_flight), FormatBytes(server.memory_limit)),
                 "last checkpoint: " + DescribeCheckpoints(server)};
  for (const std::string& warning : server.warnings) {
    lines.push_back("warning: " + Printable(warning));
  }
  if (server.shards.size() > 1 || server.uses_etcd) AddShards(server.shards, lines);
  if (server.uses_etcd) AddStandbys(server.shards, lines);
  if (!server.models.empty()) AddModels(server, lines);
  for (const ModelInfo& model : server.models) AddDetails(model, most_workers, lines);
  if (!server.accumulators.empty()) AddAccumulators(server.accumulators, lines);
  const bool is_up =
      std::ranges::all_of(server.shards, [](const auto& shard) { return shard.problem.empty(); });
  if (is_up && server.models.empty() && server.accumulators.empty()) {
    lines.insert(lines.end(), {"", "It holds no model and no accumulator."});
  }
  return lines;
}

}  // namespace gradpool::cli
