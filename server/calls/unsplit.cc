// A call that came whole to shard 0, when each shard should have had a part.
#include <memory>

#include "model/checks.h"
#include "server/calls/handlers.h"
#include "server/calls/replies.h"
#include "server/calls/routing.h"
#include "wire/messages/messages.h"

namespace gradpool::server {
namespace {

absl::Status CheckPush(const v1::PushRequest& request, const std::shared_ptr<const ModelSpec>& spec,
                       Call& call) {
  GP_ASSIGN_OR_RETURN(Bundle bundle, DecodeBundle(request, call.payload()));
  const BundleKind kind(spec, call.host().runtime.executor);
  GP_RETURN_IF_ERROR(kind.CheckType(bundle));
  return kind.Validate(bundle).status();
}

absl::Status CheckAgainstWhole(const std::shared_ptr<const ModelSpec>& spec, Call& call) {
  const v1::AnyRequest& request = call.request();
  wire::PayloadReader& payload = call.payload();
  const ModelChecks checks(spec);
  if (request.has_push()) return CheckPush(request.push(), spec, call);
  if (request.has_step()) return CheckPush(request.step().push(), spec, call);
  if (request.has_lookup()) {
    GP_ASSIGN_OR_RETURN(const NamedTensors ids, payload.Get(request.lookup().ids()));
    return checks.CheckLookup(ids).status();
  }
  if (request.has_assign()) {
    GP_ASSIGN_OR_RETURN(const NamedTensors values, payload.Get(request.assign().variables()));
    return checks.CheckAssign(values);
  }
  if (request.has_edit()) {
    GP_ASSIGN_OR_RETURN(const VariableEdit edit, DecodeEdit(request.edit(), payload));
    return checks.CheckEdit(edit);
  }
  if (request.has_import_rows()) {
    GP_ASSIGN_OR_RETURN(const TableRows rows, wire::Decode(request.import_rows().rows(), payload));
    return checks.CheckImport(request.import_rows().table(), rows);
  }
  if (request.has_load_state()) {
    GP_ASSIGN_OR_RETURN(const ModelState state,
                        wire::Decode(request.load_state().state(), payload));
    return checks.CheckState(state);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RefuseUnsplit(const CallPtr& call) {
  if (!call->request().has_open_model()) {
    GP_ASSIGN_OR_RETURN(const auto model, FindModel(*ModelToSplit(call->request()), *call));
    GP_RETURN_IF_ERROR(CheckAgainstWhole(std::make_shared<ModelSpec>(model->spec()), *call));
    if (call->is_preview()) return Proceed(*call);
  }
  return FailedPrecondition(
      "this server is shard 0 of %d, and a model's tensors must be split over them. Use gradpool's "
      "own client, and connect again if the cluster or the model has changed",
      call->host().shard.count);
}

}  // namespace gradpool::server
