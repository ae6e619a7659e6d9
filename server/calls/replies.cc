#include "server/calls/replies.h"

#include <algorithm>
#include <utility>

#include "wire/frames/gradients.h"
#include "wire/messages/messages.h"

namespace gradpool::server {

absl::StatusOr<wire::Rounding> DecodeRounding(v1::DataType round_to) {
  if (round_to == v1::DATA_TYPE_UNSPECIFIED) return std::nullopt;
  if (round_to == v1::DATA_TYPE_BFLOAT16) return DType::kBFloat16;
  if (round_to == v1::DATA_TYPE_FLOAT16) return DType::kFloat16;
  return InvalidArgument("round_to is %d; it must be bfloat16 or float16, or left out", round_to);
}

absl::StatusOr<Bundle> DecodeBundle(const v1::PushRequest& request, wire::PayloadReader& payload) {
  Bundle bundle = {.worker = request.worker(),
                   .weight = request.has_weight() ? request.weight() : 1,
                   .metrics = wire::Decode(request.metrics()),
                   .is_rounded = request.rounded()};
  GP_ASSIGN_OR_RETURN(bundle.gradients, wire::DecodeGradients(request, payload));
  // Unpacked gradients are the server's own memory, which it must not keep uncounted.
  bundle.is_lent =
      payload.is_lent() && std::ranges::none_of(request.gradients(), [](const auto& entry) {
        return wire::IsPacked(entry.second);
      });
  return bundle;
}

absl::StatusOr<VariableEdit> DecodeEdit(const v1::EditRequest& request,
                                        wire::PayloadReader& payload) {
  VariableEdit edit;
  GP_ASSIGN_OR_RETURN(edit.values, payload.Get(request.variables()));
  GP_ASSIGN_OR_RETURN(edit.masks, payload.Get(request.masks()));
  return edit;
}

absl::StatusOr<Parameters::Export> DecodeExport(const v1::ExportRowsRequest& request,
                                                const ModelChecks& checks) {
  const int64_t parts = request.has_parts() ? request.parts() : 1;
  GP_RETURN_IF_ERROR(checks.CheckExport(request.table(), request.part(), parts));
  return Parameters::Export{request.table(), static_cast<uint64_t>(request.part()),
                            static_cast<uint64_t>(parts), request.with_state()};
}

void FillPull(Reading& reading, const Wanted& wanted, wire::PayloadWriter& payload,
              v1::PullResponse& response) {
  const Version& version = *reading.version;
  response.set_step(version.step);
  response.set_incarnation(version.incarnation);
  wire::Encode(version, *response.mutable_summary());
  wire::Encode(reading.news, *response.mutable_news());
  payload.Borrow(std::move(reading.loan));
  const bool as_list = wanted.as_list && payload.mode() == wire::PayloadWriter::Mode::kPayload;
  for (const auto& [name, tensor] : version.variables) {
    if (wanted.names && !wanted.names->contains(name)) continue;
    const wire::Rounding rounding = wanted.exact.contains(name) ? std::nullopt : wanted.rounding;
    as_list ? payload.Put(name, tensor, *response.mutable_variable_list(), rounding)
            : payload.Put(tensor, (*response.mutable_variables())[name], rounding);
  }
}

void FillLookup(const LookupResult& result, wire::Rounding rounding, Reply& reply) {
  v1::LookupResponse& response = *reply.message.mutable_lookup();
  response.set_step(result.step);
  response.set_incarnation(result.incarnation);
  for (const auto& [name, rows] : result.rows)
    reply.payload.Put(rows, (*response.mutable_rows())[name], rounding);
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
