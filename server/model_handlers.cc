// The methods that open, manage, save and describe a model.
#include <optional>

#include "base/random.h"
#include "server/handlers.h"
#include "spec/comparison.h"
#include "spec/validation.h"
#include "wire/messages.h"

namespace gradpool::server {
namespace {

// In a preview it makes nothing, and only checks that it could.
absl::StatusOr<std::optional<Hosted>> CreateModel(ModelSpec spec, Call& call) {
  const Runtime& runtime = call.host().runtime;
  if (!call.is_preview()) return HostedModel::Create(std::move(spec), RandomId(), runtime);
  GP_RETURN_IF_ERROR(HostedModel::ChargeFor(spec, runtime.budget).status());
  return std::nullopt;
}

absl::Status AnswerOpened(Call& call, const HostedModel& model, bool created,
                          const std::vector<std::string>& warnings) {
  return AnswerWith(call, [&](v1::AnyResponse& message) {
    v1::OpenModelResponse& response = *message.mutable_open_model();
    response.set_created(created);
    response.set_incarnation(model.incarnation());
    wire::Encode(model.spec(), nullptr, *response.mutable_spec());
    response.mutable_warnings()->Assign(warnings.begin(), warnings.end());
  });
}

// Answers with a copy whose size only the model knows: `copy(done, room)` is asked with no room,
// and if the server is too busy for that, again once the call has waited its turn for the memory.
template <typename T, typename Copy, typename Fill>
absl::Status AnswerWithCopy(const CallPtr& call, const Copy& copy, const Fill& fill) {
  const auto answer = AnswerLater<Charged<T>>(call, [fill](Charged<T>& copied, Reply& reply) {
    reply.charge = std::move(copied.charge);
    fill(copied.value, reply);
  });
  const auto first_try = [=](absl::StatusOr<Charged<T>> copied) {
    const std::optional<uint64_t> bytes = MemoryBudget::BytesRefused(copied.status());
    if (!bytes) return answer(std::move(copied));
    call->Continue([=] {
      call->Reserve(*bytes, [=](Charge room) {
        copy(answer, room.bytes() > 0 ? std::move(room) : call->host().runtime.budget.Hold(*bytes));
      });
    });
  };
  copy(first_try, Charge());
  return absl::OkStatus();
}

}  // namespace

absl::Status Handle(const v1::OpenModelRequest& request, const CallPtr& call) {
  if (!request.has_spec()) {
    GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
    return AnswerOpened(*call, *model, /*created=*/false, {});
  }
  call->SetSubject("model", request.name());
  GP_ASSIGN_OR_RETURN(ModelSpec spec, wire::Decode(request.spec(), &call->payload()));
  GP_RETURN_IF_ERROR(Validate(spec));
  GP_ASSIGN_OR_RETURN(const auto opened,
                      call->host().registry.Open(request.name(), call->id(), [&] {
                        return CreateModel(std::exchange(spec, {}), *call);
                      }));
  if (!opened) return Proceed(*call);
  GP_RETURN_IF_ERROR(CheckCreated(*opened, request.must_create()));

  const auto* model = std::get_if<std::shared_ptr<HostedModel>>(&opened->hosted);
  if (model == nullptr) {
    return InvalidArgument("this name belongs to %s, not to a model", KindOf(opened->hosted));
  }
  std::vector<std::string> warnings;
  if (!opened->created) {
    GP_ASSIGN_OR_RETURN(warnings, CheckJoin((*model)->spec(), spec));
  }
  return AnswerOpened(*call, **model, opened->created, warnings);
}

absl::Status Handle(const v1::LeaveRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  GP_RETURN_IF_ERROR(model->Leave(call->id(), request.worker()));
  return AnswerWith(*call, [](v1::AnyResponse& message) { message.mutable_leave(); });
}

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
  if (call->is_preview()) {
    GP_RETURN_IF_ERROR(model->checks().CheckImport(request.table(), rows));
    return Proceed(*call);
  }
  model->ImportRows(call->id(), request.table(), std::move(rows),
                    [call](const absl::Status& status) {
                      if (!status.ok()) return call->Answer(status);
                      auto reply = call->NewReply();
                      reply->message.mutable_import_rows();
                      call->Answer(std::move(reply));
                    });
  return absl::OkStatus();
}

absl::Status Handle(const v1::ExportRowsRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  const auto copy = [model, request](auto done, Charge room) {
    model->ExportRows(request.table(), request.part(), request.has_parts() ? request.parts() : 1,
                      request.with_state(), std::move(done), std::move(room));
  };
  return AnswerWithCopy<TableRows>(call, copy, [](const TableRows& rows, Reply& reply) {
    wire::Encode(rows, reply.payload, *reply.message.mutable_export_rows()->mutable_rows());
  });
}

absl::Status Handle(const v1::GetStateRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  const auto copy = [model](auto done, Charge room) {
    model->State(std::move(done), std::move(room));
  };
  return AnswerWithCopy<ModelState>(call, copy, [](const ModelState& state, Reply& reply) {
    wire::Encode(state, reply.payload, *reply.message.mutable_get_state()->mutable_state());
  });
}

absl::Status Handle(const v1::LoadStateRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  GP_ASSIGN_OR_RETURN(ModelState state, wire::Decode(request.state(), call->payload()));
  if (call->is_preview()) {
    GP_RETURN_IF_ERROR(model->checks().CheckState(state));
    return Proceed(*call);
  }
  GP_RETURN_IF_ERROR(model->Load(call->id(), std::move(state), RandomId()));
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
