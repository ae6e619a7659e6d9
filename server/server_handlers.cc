// The methods of the server as a whole.
#include <type_traits>

#include "base/version.h"
#include "server/checkpointer.h"
#include "server/cluster/follower.h"
#include "server/handlers.h"
#include "server/links.h"
#include "server/replies.h"
#include "spec/validation.h"
#include "wire/messages.h"

namespace gradpool::server {
namespace {

void DescribeObjects(const Host& host, v1::DescribeServerResponse& response) {
  if (host.follower) {
    for (const auto& [name, share] : host.follower->All())
      Describe(name, *share.engine, *response.add_models());
  }
  for (const auto& entry : host.registry.All()) {
    const auto describe = [&](const auto& object) {
      auto info = object->Info();
      info.name = entry.first;
      if constexpr (std::is_same_v<decltype(info), ModelInfo>) {
        wire::Encode(info, *response.add_models());
      } else {
        wire::Encode(info, *response.add_accumulators());
      }
    };
    std::visit(describe, entry.second);
  }
}

}  // namespace

void Describe(const std::string& name, const Engine& share, v1::ModelInfo& info) {
  const Store::Usage usage = share.usage();
  info.set_name(name);
  info.set_memory(usage.bytes);
  wire::Encode(usage.table_rows, *info.mutable_table_rows());
}

absl::Status Handle(const v1::DescribeServerRequest& request, const CallPtr& call) {
  const Host& host = call->host();
  return AnswerWith(*call, [&](v1::AnyResponse& message) {
    v1::DescribeServerResponse& response = *message.mutable_describe_server();
    const MemoryBudget::Usage usage = host.runtime.budget.usage();
    response.set_version(kVersion);
    response.set_memory_limit(usage.limit);
    response.set_memory_stored(usage.stored);
    response.set_memory_in_flight(usage.in_flight);
    response.set_bytes_received(host.bytes_received);
    response.set_bytes_sent(host.bytes_sent);
    response.set_shard(host.shard.index);
    if (host.links != nullptr) {
      response.mutable_shards()->Assign(host.options.shards.begin(), host.options.shards.end());
    }
    response.set_saves_checkpoints(!host.options.data_dir.empty());
    if (request.brief()) return;
    DescribeObjects(host, response);
    if (host.checkpointer == nullptr) return;
    const Checkpointer::Report report = host.checkpointer->report();
    if (report.last) wire::Encode(*report.last, *response.mutable_last_checkpoint());
    response.set_failed_checkpoints(report.failures);
    response.mutable_warnings()->Assign(report.warnings.begin(), report.warnings.end());
  });
}

absl::Status Handle(const v1::CheckpointRequest& request, const CallPtr& call) {
  if (!request.tag().empty()) GP_RETURN_IF_ERROR(ValidateName(request.tag(), "a checkpoint's tag"));
  const auto fill = [](const CheckpointInfo& info, Reply& reply) {
    wire::Encode(info, *reply.message.mutable_checkpoint()->mutable_checkpoint());
  };
  GP_ASSIGN_OR_RETURN(auto cancel,
                      call->host().checkpointer->Request(call->id(), request.tag(),
                                                         AnswerLater<CheckpointInfo>(call, fill)));
  call->Await({std::move(cancel), [&host = call->host()] { return host.checkpointer->Explain(); }});
  return absl::OkStatus();
}

absl::Status Handle(const v1::DeleteRequest& request, const CallPtr& call) {
  call->SetSubject("deleting", request.name());
  GP_RETURN_IF_ERROR(call->host().registry.Delete(request.name(), call->id()));
  call->host().checkpointer->Soon();
  return AnswerWith(*call, [](v1::AnyResponse& message) { message.mutable_delete_(); });
}

absl::Status Handle(const v1::StopRequest& /*request*/, const CallPtr& call) {
  // The answer is queued first, so that it is not overtaken by the shutdown.
  const absl::Status status =
      AnswerWith(*call, [](v1::AnyResponse& message) { message.mutable_stop(); });
  call->host().request_stop();
  return status;
}

}  // namespace gradpool::server
