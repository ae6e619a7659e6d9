#include "server/replies.h"

#include <utility>

#include "wire/messages.h"

namespace gradpool::server {

absl::StatusOr<Bundle> DecodeBundle(const v1::PushRequest& request, wire::PayloadReader& payload) {
  Bundle bundle = {.worker = request.worker(),
                   .weight = request.has_weight() ? request.weight() : 1,
                   .metrics = wire::Decode(request.metrics())};
  GP_ASSIGN_OR_RETURN(bundle.gradients, payload.Get(request.gradients()));
  return bundle;
}

absl::StatusOr<Parameters::Export> DecodeExport(const v1::ExportRowsRequest& request,
                                                const ModelChecks& checks) {
  const int64_t parts = request.has_parts() ? request.parts() : 1;
  GP_RETURN_IF_ERROR(checks.CheckExport(request.table(), request.part(), parts));
  return Parameters::Export{request.table(), static_cast<uint64_t>(request.part()),
                            static_cast<uint64_t>(parts), request.with_state()};
}

void FillPull(Reading& reading, const Names& names, wire::PayloadWriter& payload,
              v1::PullResponse& response) {
  const Version& version = *reading.version;
  response.set_step(version.step);
  response.set_incarnation(version.incarnation);
  wire::Encode(version, *response.mutable_summary());
  payload.Borrow(std::move(reading.loan));
  for (const auto& [name, tensor] : version.variables) {
    if (!names || names->contains(name)) payload.Put(tensor, (*response.mutable_variables())[name]);
  }
}

void FillLookup(const LookupResult& result, Reply& reply) {
  reply.message.mutable_lookup()->set_step(result.step);
  reply.payload.Put(result.rows, *reply.message.mutable_lookup()->mutable_rows());
}

void FillGradient(const TakenGradient& gradient, Reply& reply) {
  v1::TakeGradientResponse& response = *reply.message.mutable_take_gradient();
  response.set_step(gradient.step);
  response.set_incarnation(gradient.incarnation);
  wire::Encode(gradient, *response.mutable_summary());
  reply.payload.Put(gradient.gradients, *response.mutable_gradients());
}

void FillRows(Charged<TableRows>& rows, Reply& reply) {
  reply.charge = std::move(rows.charge);
  wire::Encode(rows.value, reply.payload, *reply.message.mutable_export_rows()->mutable_rows());
}

void FillState(Charged<ModelState>& state, Reply& reply) {
  reply.charge = std::move(state.charge);
  wire::Encode(state.value, reply.payload, *reply.message.mutable_get_state()->mutable_state());
}

std::function<void(const absl::Status&)> AnswerEmpty(const CallPtr& call) {
  return [call, method = call->request().method_case()](const absl::Status& status) {
    if (!status.ok()) return call->Answer(status);
    auto reply = call->NewReply();
    v1::AnyResponse::GetReflection()->MutableMessage(
        &reply->message, v1::AnyResponse::descriptor()->FindFieldByNumber(method));
    call->Answer(std::move(reply));
  };
}

}  // namespace gradpool::server
