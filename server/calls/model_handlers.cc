// The methods that open, manage, save and describe a model.
#include <optional>

#include "base/random.h"
#include "base/retry.h"
#include "server/calls/handlers.h"
#include "server/calls/replies.h"
#include "server/cluster/leader.h"
#include "server/saving/checkpointer.h"
#include "spec/validation.h"
#include "wire/messages/messages.h"

namespace gradpool::server {
namespace {

// In a preview it makes nothing, and only checks that it could.
absl::StatusOr<std::optional<Hosted>> CreateModel(const ModelSpec& spec, NamedTensors pieces,
                                                  Call& call) {
  Host& host = call.host();
  GP_RETURN_IF_ERROR(Engine::CheckPieces(spec, host.shard, pieces));
  GP_ASSIGN_OR_RETURN(Charge footprint, Engine::ChargeFor(spec, host.shard, host.runtime.budget));
  if (call.is_preview()) return std::nullopt;
  GP_RETURN_IF_ERROR(call.split().refusal);
  if (host.leader && !host.leader->Missing(call.id()).empty()) {
    return Retryable(absl::UnavailableError("the cluster has recovered since the call began"));
  }

  const uint64_t identity = RandomId();
  const Sharding sharding = host.leader ? host.leader->ShardingOf(identity) : Sharding();
  if (sharding.announce) sharding.announce({Decision::Kind::kCreate, call.id()});
  return HostedModel::Drive(std::make_shared<Engine>(spec, std::move(pieces), std::move(footprint),
                                                     sharding, identity, host.runtime),
                            host.runtime, sharding);
}

absl::Status AnswerOpened(Call& call, const HostedModel& model, bool created,
                          const std::vector<std::string>& warnings) {
  return AnswerWith(call, [&](v1::AnyResponse& message) {
    v1::OpenModelResponse& response = *message.mutable_open_model();
    response.set_created(created);
    response.set_incarnation(model.incarnation());
    response.set_step(model.step());
    response.set_origin(model.origin());
    wire::Encode(model.spec(), nullptr, *response.mutable_spec());
    response.mutable_warnings()->Assign(warnings.begin(), warnings.end());
  });
}

// Runs `copy(room)` once the call has waited its turn for the memory that the copy will take.
absl::Status WithRoomToCopy(const CallPtr& call, HostedModel& model,
                            std::optional<Parameters::Export> rows,
                            const std::function<void(Charge)>& copy) {
  model.SizeOfCopy(std::move(rows), [call, copy](const absl::StatusOr<uint64_t>& bytes) {
    if (!bytes.ok()) return call->Answer(bytes.status());
    call->Continue([call, copy, bytes = *bytes] { call->Reserve(bytes, copy); });
  });
  return absl::OkStatus();
}

}  // namespace

absl::Status Handle(const v1::OpenModelRequest& request, const CallPtr& call) {
  if (!request.has_spec()) {
    GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
    return AnswerOpened(*call, *model, /*created=*/false, {});
  }
  call->SetSubject("model", request.name());
  GP_ASSIGN_OR_RETURN(ModelSpec spec,
                      wire::Decode(request.spec(), call->is_split() ? nullptr : &call->payload()));
  GP_RETURN_IF_ERROR(Validate(spec));
  NamedTensors pieces = spec.variables;
  if (call->is_split()) {
    GP_ASSIGN_OR_RETURN(pieces, call->payload().Get(request.pieces()));
  }
  for (auto& [name, value] : spec.variables) value = Tensor::Outline(value.dtype(), value.shape());
  GP_ASSIGN_OR_RETURN(const auto opened,
                      call->host().registry.Open(request.name(), call->id(), [&] {
                        return CreateModel(spec, std::move(pieces), *call);
                      }));
  if (!opened) return Proceed(*call);
  GP_RETURN_IF_ERROR(CheckCreated(*opened, request.must_create()));

  GP_ASSIGN_OR_RETURN(const auto model, AsModel(opened->hosted));
  if (opened->created) call->host().checkpointer->Soon();
  GP_ASSIGN_OR_RETURN(const std::vector<std::string> warnings,
                      model->Join(request.worker(), spec, request.update()));
  return AnswerOpened(*call, *model, opened->created, warnings);
}

absl::Status Handle(const v1::LeaveRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  GP_RETURN_IF_ERROR(model->Leave(call->id(), request.worker()));
  return AnswerWith(*call, [](v1::AnyResponse& message) { message.mutable_leave(); });
}

absl::Status Handle(const v1::SetHyperparametersRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  GP_RETURN_IF_ERROR(
      model->SetHyperparameters(call->id(), wire::Decode(request.hyperparameters())));
  return AnswerWith(*call, [](v1::AnyResponse& message) { message.mutable_set_hyperparameters(); });
}

absl::Status Handle(const v1::ReconfigureRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  GP_ASSIGN_OR_RETURN(const Settings values, wire::Decode(request.settings()));
  GP_RETURN_IF_ERROR(
      model->Reconfigure(call->id(), values, {request.names().begin(), request.names().end()}));
  return AnswerWith(*call, [](v1::AnyResponse& message) { message.mutable_reconfigure(); });
}

absl::Status Handle(const v1::ImportRowsRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  GP_ASSIGN_OR_RETURN(TableRows rows, wire::Decode(request.rows(), call->payload()));
  if (call->is_preview() || call->is_split()) {
    GP_RETURN_IF_ERROR(model->checks().CheckImport(request.table(), rows));
  }
  if (call->is_preview()) return Proceed(*call);
  // One shard must not run out of room once the others have made their parts of the import.
  Charge room;
  if (call->is_split()) {
    GP_ASSIGN_OR_RETURN(room, model->checks().ReserveForImport(request.table(), rows));
  }
  model->ImportRows(call->id(), request.table(), std::move(rows), AnswerEmpty(call),
                    std::move(room));
  return absl::OkStatus();
}

absl::Status Handle(const v1::ExportRowsRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  GP_ASSIGN_OR_RETURN(const Parameters::Export rows, DecodeExport(request, model->checks()));
  return WithRoomToCopy(call, *model, rows, [=](Charge room) {
    model->ExportRows(rows, AnswerLater<Charged<TableRows>>(call, FillRows), std::move(room),
                      call->id());
  });
}

absl::Status Handle(const v1::GetStateRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  return WithRoomToCopy(call, *model, std::nullopt, [=, worker = request.worker()](Charge room) {
    model->State(AnswerLater<Charged<ModelState>>(call, FillState), std::move(room), call->id(),
                 worker);
  });
}

absl::Status Handle(const v1::LoadStateRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  GP_ASSIGN_OR_RETURN(ModelState state, wire::Decode(request.state(), call->payload()));
  if (call->is_preview()) {
    GP_RETURN_IF_ERROR(model->checks().CheckState(state));
    return Proceed(*call);
  }
  GP_RETURN_IF_ERROR(model->Load(call->id(), std::move(state), RandomId(), call->split().refusal));
  return AnswerWith(*call, [](v1::AnyResponse& message) { message.mutable_load_state(); });
}

absl::Status Handle(const v1::DescribeModelRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  ModelInfo info = model->Info();
  info.name = request.name();
  return AnswerWith(*call, [&](v1::AnyResponse& message) {
    wire::Encode(info, *message.mutable_describe_model()->mutable_info());
  });
}

}  // namespace gradpool::server
