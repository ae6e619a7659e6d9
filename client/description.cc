#include "client/description.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "spec/validation.h"
#include "wire/messages/messages.h"

namespace gradpool::client {
namespace {

// A description is most wanted when a shard is down.
CallOptions Briefly(const CallOptions& options) {
  constexpr absl::Duration kLongest = absl::Milliseconds(500);
  return {std::min(options.timeout.value_or(kLongest), kLongest), options.interrupted};
}

void AddShare(const v1::ModelInfo& share, ModelInfo& model) {
  model.memory += share.memory();
  for (const auto& [table, rows] : share.table_rows()) model.table_rows[table] += rows;
}

void AddShard(std::string address, const v1::DescribeServerResponse& shard, ServerInfo& server) {
  server.shards.push_back({std::move(address), "", shard.memory_limit(), shard.memory_stored(),
                           shard.memory_in_flight(), shard.bytes_received(), shard.bytes_sent()});
  server.memory_limit += shard.memory_limit();
  server.memory_stored += shard.memory_stored();
  server.memory_in_flight += shard.memory_in_flight();
}

}  // namespace

absl::StatusOr<ServerInfo> DescribeServer(Connection& connection, const CallOptions& options) {
  Request request;
  request.message.mutable_describe_server();
  GP_ASSIGN_OR_RETURN(Answer answer, connection.Call(request, options));
  // A daemon that is no longer the primary describes itself too.
  if (Directory* directory = connection.directory()) {
    const std::string asked = connection.AddressOf(0);
    directory->Hear({}, answer.message.describe_server());
    if (connection.AddressOf(0) != asked) {
      GP_ASSIGN_OR_RETURN(answer, connection.Call(request, options));
    }
  }
  const v1::DescribeServerResponse& first = answer.message.describe_server();
  ServerInfo info = {.version = first.version(),
                     .saves_checkpoints = first.saves_checkpoints(),
                     .failed_checkpoints = first.failed_checkpoints(),
                     .warnings = {first.warnings().begin(), first.warnings().end()},
                     .uses_etcd = !first.seats().empty()};
  if (first.has_last_checkpoint()) info.last_checkpoint = wire::Decode(first.last_checkpoint());
  AddShard(connection.AddressOf(0), first, info);
  for (const v1::AccumulatorInfo& accumulator : first.accumulators()) {
    GP_ASSIGN_OR_RETURN(info.accumulators.emplace_back(), wire::Decode(accumulator));
  }
  for (const v1::ModelInfo& model : first.models()) {
    GP_ASSIGN_OR_RETURN(info.models.emplace_back(), wire::Decode(model));
  }

  for (int shard = 1; shard < connection.num_shards(); ++shard) {
    const absl::StatusOr<Answer> other = connection.Call(request, Briefly(options), shard);
    if (!other.ok()) {
      info.shards.push_back({connection.AddressOf(shard), std::string(other.status().message())});
      continue;
    }
    AddShard(connection.AddressOf(shard), other->message.describe_server(), info);
    for (const v1::ModelInfo& share : other->message.describe_server().models()) {
      const auto model = std::ranges::lower_bound(info.models, share.name(), {}, &ModelInfo::name);
      if (model != info.models.end() && model->name == share.name()) AddShare(share, *model);
    }
  }
  for (int shard = 0; shard < std::min(first.seats_size(), connection.num_shards()); ++shard) {
    info.shards[shard].address = first.seats(shard).primary();
    if (first.seats(shard).primary().empty()) info.shards[shard].problem = "it has no primary";
    info.shards[shard].standby = wire::DecodeStandby(first.seats(shard));
  }
  return info;
}

absl::StatusOr<ModelInfo> DescribeModel(Connection& connection, const std::string& name,
                                        const CallOptions& options) {
  Request request;
  request.message.mutable_describe_model()->set_name(name);
  GP_ASSIGN_OR_RETURN(const Answer answer, connection.Call(request, options));
  GP_ASSIGN_OR_RETURN(ModelInfo info, wire::Decode(answer.message.describe_model().info()));
  for (int shard = 1; shard < connection.num_shards(); ++shard) {
    const absl::StatusOr<Answer> other = connection.Call(request, Briefly(options), shard);
    if (other.ok()) {
      AddShare(other->message.describe_model().info(), info);
    } else {
      info.warnings.push_back(absl::StrFormat("shard %d's rows and memory are not counted: %s",
                                              shard, other.status().message()));
    }
  }
  return info;
}

absl::StatusOr<CheckpointInfo> Checkpoint(Connection& connection, const std::string& tag,
                                          const CallOptions& options) {
  if (!tag.empty()) GP_RETURN_IF_ERROR(ValidateName(tag, "a checkpoint's tag"));
  Request request;
  request.message.mutable_checkpoint()->set_tag(tag);
  GP_ASSIGN_OR_RETURN(const Answer answer, connection.Call(std::move(request), options));
  return wire::Decode(answer.message.checkpoint().checkpoint());
}

}  // namespace gradpool::client
