// The methods by which a model's workers come, go and share out work.
#include "server/calls/methods.h"
#include "wire/messages/messages.h"

namespace gradpool::server {

absl::Status Handle(const v1::LeaveRequest& request, const CallPtr& call) {
  return Submit(call, input::Leave{request.worker()});
}

absl::Status Handle(const v1::ClaimRequest& request, const CallPtr& call) {
  return Submit(call, input::Claim{request.key()},
                [](bool won, Reply& reply) { reply.message.mutable_claim()->set_won(won); });
}

absl::Status Handle(const v1::ClaimPartRequest& request, const CallPtr& call) {
  const PartRequest wanted = {.key = request.key(),
                              .parts = request.parts(),
                              .finished = {request.finished().begin(), request.finished().end()},
                              .wants_another = !request.only_finish()};
  return Submit(call, input::ClaimPart{request.worker(), wanted},
                [](const PartClaim& claim, Reply& reply) {
                  reply.message.mutable_claim_part()->set_unfinished(claim.unfinished);
                  if (claim.part) reply.message.mutable_claim_part()->set_part(*claim.part);
                });
}

absl::Status Handle(const v1::TaskRequest& request, const CallPtr& call) {
  const Bookmark since = wire::Decode(request.since());
  if (!v1::TaskAction_IsValid(request.action()))
    return InvalidArgument("action is %d, which is unknown", request.action());
  if (request.action() != v1::TASK_ACTION_UNSPECIFIED) {
    return Submit(call, input::EndTask{request.worker(), request.key(), since,
                                       request.action() == v1::TASK_ACTION_FINISH});
  }
  return Submit(call, input::BeginTask{request.worker(), request.key(), since, request.wait()},
                [](const TaskClaim& claim, Reply& reply) {
                  reply.message.mutable_task()->set_won(claim.won);
                  wire::Encode(claim.job, *reply.message.mutable_task()->mutable_job());
                });
}

absl::Status Handle(const v1::TakeBatchesRequest& request, const CallPtr& call) {
  input::TakeBatches wanted = {.worker = request.worker(),
                               .data = request.data(),
                               .batches = wire::Decode(request.batches()),
                               .wait = request.wait()};
  if (request.has_unpushed()) wanted.unpushed = wire::Decode(request.unpushed());
  return Submit(call, std::move(wanted), [](const TakenBatches& taken, Reply& reply) {
    v1::TakeBatchesResponse& response = *reply.message.mutable_take_batches();
    response.set_outcome(static_cast<v1::BatchOutcome>(taken.outcome));
    wire::Encode(taken.grant, *response.mutable_grant());
    wire::Encode(taken.job, *response.mutable_job());
  });
}

}  // namespace gradpool::server
