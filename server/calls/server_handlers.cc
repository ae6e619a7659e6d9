// The methods of the server as a whole.
#include "base/text/log.h"
#include "base/text/text.h"
#include "base/version.h"
#include "server/calls/handlers.h"
#include "server/calls/replies.h"
#include "server/monitoring/description.h"
#include "server/network/links.h"
#include "server/saving/checkpointer.h"
#include "spec/validation.h"
#include "wire/messages/messages.h"

namespace gradpool::server {
namespace {

absl::Status Await(Checkpointer::Errand errand, Call& call) {
  const char* before = errand.take_back ? "the restore goes on if it has begun, but " : "";
  GP_ASSIGN_OR_RETURN(auto cancel, call.host().checkpointer->Request(std::move(errand)));
  call.Await({std::move(cancel),
              [before, &host = call.host()] { return before + host.checkpointer->Explain(); }});
  return absl::OkStatus();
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
    const ServerInfo shard = DescribeShard(host);
    for (const ModelInfo& model : shard.models) wire::Encode(model, *response.add_models());
    for (const AccumulatorInfo& accumulator : shard.accumulators) {
      wire::Encode(accumulator, *response.add_accumulators());
    }
    if (shard.last_checkpoint) {
      wire::Encode(*shard.last_checkpoint, *response.mutable_last_checkpoint());
    }
    response.set_failed_checkpoints(shard.failed_checkpoints);
    response.mutable_warnings()->Assign(shard.warnings.begin(), shard.warnings.end());
  });
}

absl::Status Handle(const v1::CheckpointRequest& request, const CallPtr& call) {
  if (!request.tag().empty()) GP_RETURN_IF_ERROR(ValidateName(request.tag(), "a checkpoint's tag"));
  const auto fill = [](const CheckpointInfo& info, Reply& reply) {
    wire::Encode(info, *reply.message.mutable_checkpoint()->mutable_checkpoint());
  };
  return Await(
      {.call = call->id(), .tag = request.tag(), .done = AnswerLater<CheckpointInfo>(call, fill)},
      *call);
}

absl::Status Handle(const v1::ListCheckpointsRequest& /*request*/, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> all, call->host().checkpointer->List());
  return AnswerWith(*call, [&](v1::AnyResponse& message) {
    auto& listed = *message.mutable_list_checkpoints();
    for (const CheckpointInfo& info : all) wire::Encode(info, *listed.add_checkpoints());
  });
}

absl::Status Handle(const v1::RestoreRequest& request, const CallPtr& call) {
  call->SetSubject("restoring", request.name());
  checkpoint::Wish wish = {.name = request.name(), .tag = request.tag()};
  if (request.has_checkpoint()) wish.number = request.checkpoint();
  const auto fill = [](const CheckpointInfo& info, Reply& reply) {
    wire::Encode(info, *reply.message.mutable_restore()->mutable_checkpoint());
  };
  return Await({.call = call->id(),
                .take_back = std::move(wish),
                .done = AnswerLater<CheckpointInfo>(call, fill)},
               *call);
}

absl::Status Handle(const v1::DeleteRequest& request, const CallPtr& call) {
  call->SetSubject("deleting", request.name());
  GP_RETURN_IF_ERROR(call->host().registry.Delete(request.name(), call->id()));
  call->host().checkpointer->Soon();
  Log(LogLevel::kInfo, Quote(request.name()) + " was deleted");
  return AnswerWith(*call, [](v1::AnyResponse& message) { message.mutable_delete_(); });
}

absl::Status Handle(const v1::StopRequest& request, const CallPtr& call) {
  call->Await({[] { return true; },
               [&host = call->host()] {
                 return "the server is stopping, but " + host.checkpointer->Explain();
               }});
  if (request.force()) {
    call->host().request_stop([call](const absl::Status& saved) {
      auto reply = call->NewReply();
      v1::StopResponse& response = *reply->message.mutable_stop();
      if (!saved.ok())
        response.set_warning(
            absl::StrFormat("the server has stopped with no last checkpoint: %s", saved.message()));
      call->Answer(std::move(reply));
    });
  } else {
    call->host().checkpointer->StopIfSaved([answer = AnswerEmpty(call)](const absl::Status& saved) {
      // Whatever the cause, a retry is for the caller to decide on.
      answer(saved.ok() ? saved : absl::FailedPreconditionError(saved.message()));
    });
  }
  return absl::OkStatus();
}

}  // namespace gradpool::server
