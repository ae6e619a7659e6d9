// The methods of the server as a whole.
#include "base/text/log.h"
#include "base/text/text.h"
#include "base/version.h"
#include "server/calls/methods.h"
#include "server/failover/member.h"
#include "server/monitoring/description.h"
#include "server/saving/checkpointer.h"
#include "spec/validation.h"
#include "wire/messages/messages.h"

namespace gradpool::server {
namespace {

absl::Status Await(Checkpointer::Errand errand, Call& call) {
  const char* before = errand.take_back ? "the restore goes on if it has begun, but " : "";
  GP_ASSIGN_OR_RETURN(auto cancel, call.daemon().checkpointer->Request(std::move(errand)));
  call.Await({std::move(cancel), [before, &daemon = call.daemon()] {
                return before + daemon.checkpointer->Explain();
              }});
  return absl::OkStatus();
}

}  // namespace

absl::Status Handle(const v1::DescribeServerRequest& request, const CallPtr& call) {
  const Daemon& daemon = call->daemon();
  v1::DescribeServerResponse& response = *call->reply().message.mutable_describe_server();
  const MemoryBudget::Usage usage = daemon.runtime.budget.usage();
  response.set_version(kVersion);
  response.set_memory_limit(usage.limit);
  response.set_memory_stored(usage.stored);
  response.set_memory_in_flight(usage.in_flight);
  response.set_bytes_received(daemon.bytes_received);
  response.set_bytes_sent(daemon.bytes_sent);
  response.set_shard(daemon.shard.index);
  if (daemon.member != nullptr) {
    const auto standing = daemon.member->standing();
    response.mutable_seats()->Assign(standing->shards.begin(), standing->shards.end());
    response.set_advertised(daemon.member->self().address);
  } else if (daemon.shard.count > 1) {
    response.mutable_shards()->Assign(daemon.options.shards.begin(), daemon.options.shards.end());
  }
  response.set_saves_checkpoints(!daemon.options.data_dir.empty());
  if (request.brief()) return Answered(*call);
  const ServerInfo shard = DescribeShard(daemon);
  for (const ModelInfo& model : shard.models) wire::Encode(model, *response.add_models());
  for (const AccumulatorInfo& accumulator : shard.accumulators) {
    wire::Encode(accumulator, *response.add_accumulators());
  }
  if (shard.last_checkpoint) {
    wire::Encode(*shard.last_checkpoint, *response.mutable_last_checkpoint());
  }
  response.set_failed_checkpoints(shard.failed_checkpoints);
  response.mutable_warnings()->Assign(shard.warnings.begin(), shard.warnings.end());
  return Answered(*call);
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
  GP_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> all, call->daemon().checkpointer->List());
  auto& listed = *call->reply().message.mutable_list_checkpoints();
  for (const CheckpointInfo& info : all) wire::Encode(info, *listed.add_checkpoints());
  return Answered(*call);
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
  const auto announce = [&, member = call->daemon().member](const Hosted& deleted) {
    if (member != nullptr) member->NoteDeleted(IdentityOf(deleted), call->id());
  };
  GP_RETURN_IF_ERROR(call->daemon().registry.Delete(request.name(), call->id(), announce));
  call->daemon().checkpointer->Soon();
  Log(LogLevel::kInfo, Quote(request.name()) + " was deleted");
  return Answered(*call);
}

absl::Status Handle(const v1::StopRequest& request, const CallPtr& call) {
  call->Await({[] { return true; },
               [&daemon = call->daemon()] {
                 return "the server is stopping, but " + daemon.checkpointer->Explain();
               }});
  if (request.force()) {
    call->daemon().request_stop([call](const absl::Status& saved) {
      call->reply().message.mutable_stop()->set_warning(
          std::string(StoppedUnsaved(saved).message()));
      call->Answer(absl::OkStatus());
    });
  } else {
    call->daemon().checkpointer->StopIfSaved([call](const absl::Status& saved) {
      // Whatever the cause, a retry is for the caller to decide on.
      call->Answer(saved.ok() ? saved : absl::FailedPreconditionError(saved.message()));
    });
  }
  return absl::OkStatus();
}

}  // namespace gradpool::server
