#include "server/calls/handlers.h"

namespace gradpool::server {

absl::Status Dispatch(const CallPtr& call) {
  using Any = v1::AnyRequest;
  const Any& request = call->request();
  switch (request.method_case()) {
    case Any::kOpenAccumulator:
      return Handle(request.open_accumulator(), call);
    case Any::kApply:
      return Handle(request.apply(), call);
    case Any::kTake:
      return Handle(request.take(), call);
    case Any::kSetGlobalStep:
      return Handle(request.set_global_step(), call);
    case Any::kDescribeAccumulator:
      return Handle(request.describe_accumulator(), call);
    case Any::kOpenModel:
      return Handle(request.open_model(), call);
    case Any::kPush:
      return Handle(request.push(), call);
    case Any::kPull:
      return Handle(request.pull(), call);
    case Any::kStep:
      return Handle(request.step(), call);
    case Any::kLeave:
      return Handle(request.leave(), call);
    case Any::kLookup:
      return Handle(request.lookup(), call);
    case Any::kImportRows:
      return Handle(request.import_rows(), call);
    case Any::kExportRows:
      return Handle(request.export_rows(), call);
    case Any::kClaim:
      return Handle(request.claim(), call);
    case Any::kClaimPart:
      return Handle(request.claim_part(), call);
    case Any::kTask:
      return Handle(request.task(), call);
    case Any::kTakeBatches:
      return Handle(request.take_batches(), call);
    case Any::kEdit:
      return Handle(request.edit(), call);
    case Any::kSetHyperparameters:
      return Handle(request.set_hyperparameters(), call);
    case Any::kReconfigure:
      return Handle(request.reconfigure(), call);
    case Any::kTakeGradient:
      return Handle(request.take_gradient(), call);
    case Any::kAssign:
      return Handle(request.assign(), call);
    case Any::kGetState:
      return Handle(request.get_state(), call);
    case Any::kLoadState:
      return Handle(request.load_state(), call);
    case Any::kDescribeModel:
      return Handle(request.describe_model(), call);
    case Any::kDescribeServer:
      return Handle(request.describe_server(), call);
    case Any::kDelete:
      return Handle(request.delete_(), call);
    case Any::kStop:
      return Handle(request.stop(), call);
    case Any::kCheckpoint:
      return Handle(request.checkpoint(), call);
    case Any::kListCheckpoints:
      return Handle(request.list_checkpoints(), call);
    case Any::kRestore:
      return Handle(request.restore(), call);
    case Any::METHOD_NOT_SET:
      break;
  }
  return InvalidArgument("the request names no method");
}

bool MayBlock(const v1::AnyRequest& request) {
  return request.has_open_model() || request.has_open_accumulator() || request.has_delete_() ||
         request.has_list_checkpoints();
}

bool MayWait(const v1::AnyRequest& request) {
  return request.has_step() || request.pull().min_step() > 0 || request.has_take() ||
         request.has_take_gradient() || request.has_checkpoint() || request.task().wait() ||
         request.take_batches().wait() || request.has_restore();
}

bool OnlyReads(const v1::AnyRequest& request) {
  return request.has_pull() || request.has_export_rows() || request.has_get_state() ||
         request.has_take_gradient() || request.has_describe_model() ||
         request.has_describe_accumulator() || request.has_describe_server() ||
         request.has_checkpoint() || request.has_list_checkpoints() ||
         (request.has_lookup() && request.lookup().read_only()) ||
         (request.has_open_model() && !request.open_model().has_spec());
}

absl::StatusOr<std::shared_ptr<HostedModel>> FindModel(const std::string& name, Call& call) {
  call.SetSubject("model", name);
  if (call.split().model) return call.split().model;
  GP_ASSIGN_OR_RETURN(auto model, call.host().registry.FindModel(name));
  if (call.origin() == 0 || call.origin() == model->origin()) return model;
  return Failure(absl::StatusCode::kNotFound,
                 "it has been created anew since this worker opened it, and is at step %d; open it "
                 "again to train the new one",
                 model->step());
}

absl::Status CheckCreated(const Registry::Opened& opened, bool must_create) {
  if (opened.created || !must_create) return absl::OkStatus();
  return Failure(absl::StatusCode::kAlreadyExists,
                 "%s of this name exists already, and joining it was ruled out",
                 KindOf(opened.hosted));
}

}  // namespace gradpool::server
