// The table of methods. A new method needs its messages, a row here and a handler.
#pragma once

#include "server/calls/handlers.h"

namespace gradpool::server {

// accumulator_handlers.cc
absl::Status Handle(const v1::OpenAccumulatorRequest& request, const CallPtr& call);
absl::Status Handle(const v1::ApplyRequest& request, const CallPtr& call);
absl::Status Handle(const v1::TakeRequest& request, const CallPtr& call);
absl::Status Handle(const v1::SetGlobalStepRequest& request, const CallPtr& call);
absl::Status Handle(const v1::DescribeAccumulatorRequest& request, const CallPtr& call);

// training_handlers.cc
absl::Status Handle(const v1::ReportRequest& request, const CallPtr& call);
absl::Status Handle(const v1::DepositRequest& request, const CallPtr& call);
OrStaged Stage(const v1::PushRequest& request, const CallPtr& call, const ModelChecks& checks);
OrStaged Stage(const v1::StepRequest& request, const CallPtr& call, const ModelChecks& checks);
OrStaged Stage(const v1::PullRequest& request, const CallPtr& call, const ModelChecks& checks);
OrStaged Stage(const v1::TakeGradientRequest&, const CallPtr& call, const ModelChecks& checks);
OrStaged Stage(const v1::AssignRequest& request, const CallPtr& call, const ModelChecks& checks);
OrStaged Stage(const v1::EditRequest& request, const CallPtr& call, const ModelChecks& checks);

// table_handlers.cc
OrStaged Stage(const v1::LookupRequest& request, const CallPtr& call, const ModelChecks& checks);
OrStaged Stage(const v1::ImportRowsRequest& request, const CallPtr& call,
               const ModelChecks& checks);
OrStaged Stage(const v1::DeleteRowsRequest& request, const CallPtr& call,
               const ModelChecks& checks);
OrStaged Stage(const v1::ExportRowsRequest& request, const CallPtr& call,
               const ModelChecks& checks);

// sharing_handlers.cc
absl::Status Handle(const v1::LeaveRequest& request, const CallPtr& call);
absl::Status Handle(const v1::ClaimRequest& request, const CallPtr& call);
absl::Status Handle(const v1::ClaimPartRequest& request, const CallPtr& call);
absl::Status Handle(const v1::TaskRequest& request, const CallPtr& call);
absl::Status Handle(const v1::TakeBatchesRequest& request, const CallPtr& call);

// model_handlers.cc
OrStaged StageDefinition(const CallPtr& call);
absl::Status Handle(const v1::OpenModelRequest& request, const CallPtr& call);
absl::Status Handle(const v1::SetHyperparametersRequest& request, const CallPtr& call);
absl::Status Handle(const v1::ReconfigureRequest& request, const CallPtr& call);
absl::Status Handle(const v1::DescribeModelRequest& request, const CallPtr& call);
OrStaged Stage(const v1::PrepareWarmStartRequest& request, const CallPtr& call,
               const ModelChecks& checks);
OrStaged Stage(const v1::GetStateRequest& request, const CallPtr& call, const ModelChecks& checks);
OrStaged Stage(const v1::LoadStateRequest& request, const CallPtr& call, const ModelChecks& checks);

// server_handlers.cc
absl::Status Handle(const v1::DescribeServerRequest& request, const CallPtr& call);
absl::Status Handle(const v1::CheckpointRequest& request, const CallPtr& call);
absl::Status Handle(const v1::ListCheckpointsRequest& request, const CallPtr& call);
absl::Status Handle(const v1::RestoreRequest& request, const CallPtr& call);
absl::Status Handle(const v1::DeleteRequest& request, const CallPtr& call);
absl::Status Handle(const v1::StopRequest& request, const CallPtr& call);

// The result refers to `any`. A method with no row does not compile.
inline Method MethodOf(const v1::AnyRequest& any) {
  using enum Method::Trait;
  using Any = v1::AnyRequest;
  const auto only_if = [](bool condition, unsigned traits) { return condition ? traits : 0; };

  // A call that one shard handles whole.
  const auto whole = [](const auto& request, unsigned traits, const std::string* model = nullptr) {
    return Method{traits, model, [&request](const CallPtr& call) { return Handle(request, call); }};
  };
  const auto on_model = [&](const auto& request, unsigned traits) {
    return whole(request, traits, &request.name());
  };
  // A call on a model's tensors, of which every shard stages its part.
  const auto split = [](const auto& request, const std::string& model, unsigned traits,
                        const char* denial = nullptr) {
    const auto stage = [&request](const CallPtr& call, const ModelChecks* checks) {
      return Stage(request, call, *checks);
    };
    return Method{.traits = traits, .model = &model, .stage = stage, .denial = denial};
  };

  switch (any.method_case()) {
    case Any::kOpenAccumulator:
      return whole(any.open_accumulator(), kRemembered | kBlocks);
    case Any::kApply:
      return whole(any.apply(), kRemembered);
    case Any::kTake:
      return whole(any.take(), kRemembered | kWaits);
    case Any::kSetGlobalStep:
      return whole(any.set_global_step(), kRemembered);
    case Any::kDescribeAccumulator:
      return whole(any.describe_accumulator(), kForReaders);

    case Any::kOpenModel:
      if (!any.open_model().has_spec()) return on_model(any.open_model(), kForReaders | kBlocks);
      return {
          .traits = kDefines | kRemembered | kBlocks,
          .model = &any.open_model().name(),
          .stage = [](const CallPtr& call, const ModelChecks*) { return StageDefinition(call); },
          .denial = "defining a model; join it by its name alone"};
    case Any::kPrepareWarmStart:
      return split(any.prepare_warm_start(), any.prepare_warm_start().name(), kChangesNothing);
    case Any::kPush:
      return split(any.push(), any.push().name(), kRemembered);
    case Any::kStep:
      return split(any.step(), any.step().push().name(), kRemembered | kWaits);
    case Any::kPull:
      return split(any.pull(), any.pull().name(),
                   kForReaders | only_if(any.pull().min_step() > 0, kWaits));
    case Any::kLookup:
      return split(any.lookup(), any.lookup().name(),
                   any.lookup().read_only() ? kForReaders : kRemembered,
                   "a lookup that may create rows; turn `create` off");
    case Any::kTakeGradient:
      return split(any.take_gradient(), any.take_gradient().name(), kChangesNothing | kWaits);
    case Any::kAssign:
      return split(any.assign(), any.assign().name(), kRemembered);
    case Any::kEdit:
      return split(any.edit(), any.edit().name(), kRemembered);
    case Any::kImportRows:
      return split(any.import_rows(), any.import_rows().name(), kRemembered);
    case Any::kDeleteRows:
      return split(any.delete_rows(), any.delete_rows().name(), kRemembered);
    case Any::kExportRows:
      return split(any.export_rows(), any.export_rows().name(), kForReaders);
    case Any::kGetState:
      return split(any.get_state(), any.get_state().name(), kForReaders);
    case Any::kLoadState:
      return split(any.load_state(), any.load_state().name(), kRemembered);

    case Any::kDeposit:
      return whole(any.deposit(), kChangesNothing | kOnAnyShard | kUnconfirmed,
                   &any.deposit().push().name());
    case Any::kReport:
      return on_model(any.report(), 0);
    case Any::kLeave:
      return on_model(any.leave(), kRemembered);
    case Any::kClaim:
      return on_model(any.claim(), kRemembered);
    case Any::kClaimPart:
      return on_model(any.claim_part(), kRemembered);
    case Any::kTask:
      return on_model(any.task(), kRemembered | only_if(any.task().wait(), kWaits));
    case Any::kTakeBatches:
      return on_model(any.take_batches(), only_if(any.take_batches().wait(), kWaits));
    case Any::kSetHyperparameters:
      return on_model(any.set_hyperparameters(), kRemembered);
    case Any::kReconfigure:
      return on_model(any.reconfigure(), kRemembered);
    case Any::kDescribeModel:
      return on_model(any.describe_model(), kForReaders | kOnAnyShard);

    case Any::kDescribeServer:
      return whole(any.describe_server(), kForReaders | kOnAnyShard | kUnconfirmed);
    case Any::kDelete:
      return whole(any.delete_(), kRemembered | kBlocks);
    case Any::kStop:
      return whole(any.stop(), kUnconfirmed);
    case Any::kCheckpoint:
      return whole(any.checkpoint(), kChangesNothing | kRemembered | kWaits);
    case Any::kListCheckpoints:
      return whole(any.list_checkpoints(), kForReaders | kBlocks);
    case Any::kRestore:
      return whole(any.restore(), kRemembered | kWaits);
    case Any::METHOD_NOT_SET:
      break;
  }
  return {.handle = [](const CallPtr&) { return InvalidArgument("the request names no method"); }};
}

}  // namespace gradpool::server
