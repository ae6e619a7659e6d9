// What each method does. A handler either fails, or sees to it that its call is answered.
#pragma once

#include "absl/status/status.h"
#include "gradpool/v1/service.pb.h"
#include "server/calls/call.h"

namespace gradpool::server {

absl::Status Dispatch(const CallPtr& call);
// Whether its handler must stay off the threads that serve the network.
bool MayBlock(const v1::AnyRequest& request);
// Whether it may wait for other calls.
bool MayWait(const v1::AnyRequest& request);
// Whether it leaves all that a checkpoint holds as it is.
bool OnlyReads(const v1::AnyRequest& request);

absl::Status Handle(const v1::OpenAccumulatorRequest& request, const CallPtr& call);
absl::Status Handle(const v1::ApplyRequest& request, const CallPtr& call);
absl::Status Handle(const v1::TakeRequest& request, const CallPtr& call);
absl::Status Handle(const v1::SetGlobalStepRequest& request, const CallPtr& call);
absl::Status Handle(const v1::DescribeAccumulatorRequest& request, const CallPtr& call);

absl::Status Handle(const v1::PushRequest& request, const CallPtr& call);
absl::Status Handle(const v1::PullRequest& request, const CallPtr& call);
absl::Status Handle(const v1::StepRequest& request, const CallPtr& call);
absl::Status Handle(const v1::LookupRequest& request, const CallPtr& call);
absl::Status Handle(const v1::TakeGradientRequest& request, const CallPtr& call);
absl::Status Handle(const v1::AssignRequest& request, const CallPtr& call);
absl::Status Handle(const v1::EditRequest& request, const CallPtr& call);

absl::Status Handle(const v1::ClaimRequest& request, const CallPtr& call);
absl::Status Handle(const v1::ClaimPartRequest& request, const CallPtr& call);
absl::Status Handle(const v1::TaskRequest& request, const CallPtr& call);
absl::Status Handle(const v1::TakeBatchesRequest& request, const CallPtr& call);

absl::Status Handle(const v1::OpenModelRequest& request, const CallPtr& call);
absl::Status Handle(const v1::LeaveRequest& request, const CallPtr& call);
absl::Status Handle(const v1::SetHyperparametersRequest& request, const CallPtr& call);
absl::Status Handle(const v1::ReconfigureRequest& request, const CallPtr& call);
absl::Status Handle(const v1::ImportRowsRequest& request, const CallPtr& call);
absl::Status Handle(const v1::ExportRowsRequest& request, const CallPtr& call);
absl::Status Handle(const v1::GetStateRequest& request, const CallPtr& call);
absl::Status Handle(const v1::LoadStateRequest& request, const CallPtr& call);
absl::Status Handle(const v1::DescribeModelRequest& request, const CallPtr& call);

absl::Status Handle(const v1::DescribeServerRequest& request, const CallPtr& call);
absl::Status Handle(const v1::CheckpointRequest& request, const CallPtr& call);
absl::Status Handle(const v1::ListCheckpointsRequest& request, const CallPtr& call);
absl::Status Handle(const v1::RestoreRequest& request, const CallPtr& call);
absl::Status Handle(const v1::DeleteRequest& request, const CallPtr& call);
absl::Status Handle(const v1::StopRequest& request, const CallPtr& call);

// ---- For the handlers ----

// All that a follower knows of a model.
void Describe(const std::string& name, const Engine& share, v1::ModelInfo& info);

// Also makes the model the call's subject.
absl::StatusOr<std::shared_ptr<HostedModel>> FindModel(const std::string& name, Call& call);

// AlreadyExists if the call had to create what it has only found.
absl::Status CheckCreated(const Registry::Opened& opened, bool must_create);

// Answers at once with what `fill(v1::AnyResponse&)` writes.
template <typename Fill>
absl::Status AnswerWith(Call& call, Fill fill) {
  auto reply = call.NewReply();
  fill(reply->message);
  call.Answer(std::move(reply));
  return absl::OkStatus();
}

// A callback for StatusOr<T> that answers with the failure, or with what `fill(T&, Reply&)` writes.
template <typename T, typename Fill>
std::function<void(absl::StatusOr<T>)> AnswerLater(const CallPtr& call, Fill fill) {
  return [call, fill = std::move(fill)](absl::StatusOr<T> result) {
    if (!result.ok()) return call->Answer(result.status());
    auto reply = call->NewReply();
    fill(*result, *reply);
    call->Answer(std::move(reply));
  };
}

inline absl::Status Proceed(Call& call) {
  call.Proceed();
  return absl::OkStatus();
}

}  // namespace gradpool::server
