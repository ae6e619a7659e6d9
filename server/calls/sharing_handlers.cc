// The methods by which a model's workers share out work.
#include "server/calls/handlers.h"
#include "server/calls/replies.h"
#include "wire/messages/messages.h"

namespace gradpool::server {
namespace {

absl::Status AwaitIdly(Call& call, const std::shared_ptr<HostedModel>& model, WaitId wait) {
  call.Await({[model, wait] { return model->Cancel(wait); },
              [model, wait] { return model->ExplainIdler(wait); }});
  return absl::OkStatus();
}

}  // namespace

absl::Status Handle(const v1::ClaimRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  GP_ASSIGN_OR_RETURN(const bool won, model->Claim(call->id(), request.key()));
  return AnswerWith(*call,
                    [&](v1::AnyResponse& message) { message.mutable_claim()->set_won(won); });
}

absl::Status Handle(const v1::ClaimPartRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  const PartRequest wanted = {.key = request.key(),
                              .parts = request.parts(),
                              .finished = {request.finished().begin(), request.finished().end()},
                              .wants_another = !request.only_finish()};
  GP_ASSIGN_OR_RETURN(const PartClaim claim,
                      model->ClaimPart(call->id(), request.worker(), wanted));
  return AnswerWith(*call, [&](v1::AnyResponse& message) {
    message.mutable_claim_part()->set_unfinished(claim.unfinished);
    if (claim.part) message.mutable_claim_part()->set_part(*claim.part);
  });
}

absl::Status Handle(const v1::TaskRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  const TaskRequest task = {request.worker(), request.key(), wire::Decode(request.since())};
  if (!v1::TaskAction_IsValid(request.action())) {
    return InvalidArgument("action is %d, which is unknown", request.action());
  }
  if (request.action() != v1::TASK_ACTION_UNSPECIFIED) {
    GP_RETURN_IF_ERROR(
        model->EndTask(call->id(), task, request.action() == v1::TASK_ACTION_FINISH));
    return AnswerWith(*call, [](v1::AnyResponse& message) { message.mutable_task(); });
  }
  const auto fill = [](const TaskClaim& claim, Reply& reply) {
    reply.message.mutable_task()->set_won(claim.won);
    wire::Encode(claim.job, *reply.message.mutable_task()->mutable_job());
  };
  return AwaitIdly(*call, model,
                   model->BeginTask(task, request.wait(), AnswerLater<TaskClaim>(call, fill)));
}

absl::Status Handle(const v1::TakeBatchesRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  BatchesRequest wanted = {.worker = request.worker(),
                           .data = request.data(),
                           .batches = wire::Decode(request.batches()),
                           .wait = request.wait()};
  if (request.has_unpushed()) wanted.unpushed = wire::Decode(request.unpushed());
  const auto fill = [](const TakenBatches& taken, Reply& reply) {
    v1::TakeBatchesResponse& response = *reply.message.mutable_take_batches();
    response.set_outcome(static_cast<v1::BatchOutcome>(taken.outcome));
    wire::Encode(taken.grant, *response.mutable_grant());
    wire::Encode(taken.job, *response.mutable_job());
  };
  return AwaitIdly(*call, model,
                   model->TakeBatches(std::move(wanted), AnswerLater<TakenBatches>(call, fill)));
}

}  // namespace gradpool::server
