// The methods that a model's workers call at every step.
#include <optional>

#include "base/text/text.h"
#include "server/calls/handlers.h"
#include "server/calls/replies.h"
#include "wire/messages/messages.h"

namespace gradpool::server {
namespace {

absl::StatusOr<PushRequest> DecodePush(const v1::PushRequest& request, Call& call) {
  PushRequest push = {
      .call = call.id(),
      .stamp = {request.incarnation(), request.local_step()},
      .riders = {wire::Decode(request.hyperparameters()), wire::Decode(request.scheduled()),
                 wire::DecodeEach(request.extras())},
      .batches = wire::DecodeEach(request.batches()),
      .digest = request.digest(),
      .reservation = call.TakeReservation(),
      .is_preview = call.is_preview(),
      .refusal = call.split().refusal,
      .elsewhere = call.split().size};
  if (request.has_revision()) push.revision = request.revision();
  GP_ASSIGN_OR_RETURN(push.bundle, DecodeBundle(request, call.payload()));
  return push;
}

void Encode(const PushVerdict& verdict, v1::PushResponse& response) {
  response.set_accepted(verdict.accepted);
  response.set_step(verdict.step);
  response.set_incarnation(verdict.incarnation);
  response.set_stale_streak(verdict.stale_streak);
  response.set_warning(verdict.warning);
  wire::EncodeEach(verdict.batches, *response.mutable_batches());
}

template <typename Request>
absl::StatusOr<Wanted> WantedOf(const Request& request, const HostedModel& model) {
  for (const std::string& name : request.names()) {
    if (model.variables().contains(name)) continue;
    return InvalidArgument("there is no variable %s; the variables are %s", Quote(name),
                           QuoteKeys(model.variables()));
  }
  return Wanted::Decode(request, model.checks().layout().spec());
}

// `before` leads up to the model's own account of what it lacks.
absl::Status Await(Call& call, const std::shared_ptr<HostedModel>& model, WaitId wait,
                   std::string before = "") {
  call.Await({[model, wait] { return model->Cancel(wait); },
              [model, before = std::move(before)] { return before + model->Explain(); }});
  return absl::OkStatus();
}

}  // namespace

absl::Status Handle(const v1::PushRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  GP_ASSIGN_OR_RETURN(PushRequest push, DecodePush(request, *call));
  GP_ASSIGN_OR_RETURN(const std::optional<PushVerdict> verdict, model->Push(std::move(push)));
  if (!verdict) return Proceed(*call);
  return AnswerWith(*call,
                    [&](v1::AnyResponse& message) { Encode(*verdict, *message.mutable_push()); });
}

absl::Status Handle(const v1::StepRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.push().name(), *call));
  GP_ASSIGN_OR_RETURN(PushRequest push, DecodePush(request.push(), *call));
  push.since = wire::Decode(request.since());
  GP_ASSIGN_OR_RETURN(Wanted wanted, WantedOf(request, *model));
  if (call->is_split() && call->is_preview()) {
    // The other shards have no part to read into yet, so all that can be given is the verdict.
    GP_ASSIGN_OR_RETURN(const std::optional<PushVerdict> verdict, model->Push(std::move(push)));
    if (!verdict) return Proceed(*call);
    return AnswerWith(*call, [&](v1::AnyResponse& message) {
      Encode(*verdict, *message.mutable_step()->mutable_push());
    });
  }
  const auto fill = [wanted = std::move(wanted)](StepReply& step, Reply& reply) {
    v1::StepResponse& response = *reply.message.mutable_step();
    Encode(step.verdict, *response.mutable_push());
    FillPull(step.reading, wanted, reply.payload, *response.mutable_pull());
  };
  GP_ASSIGN_OR_RETURN(const std::optional<WaitId> wait,
                      model->Step(std::move(push), AnswerLater<StepReply>(call, fill)));
  if (!wait) return Proceed(*call);
  return Await(*call, model, *wait,
               "the push has been received, so go on with pull(min_step) and do not repeat it; ");
}

absl::Status Handle(const v1::PullRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  GP_ASSIGN_OR_RETURN(Wanted wanted, WantedOf(request, *model));
  const auto fill = [wanted = std::move(wanted)](Reading& reading, Reply& reply) {
    FillPull(reading, wanted, reply.payload, *reply.message.mutable_pull());
  };
  const WaitId wait =
      model->Pull(request.worker(), request.min_step(), AnswerLater<Reading>(call, fill),
                  call->id(), wire::Decode(request.since()));
  return Await(*call, model, wait, absl::StrFormat("step %d is wanted, but ", request.min_step()));
}

absl::Status Handle(const v1::LookupRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  GP_ASSIGN_OR_RETURN(NamedTensors ids, call->payload().Get(request.ids()));
  GP_ASSIGN_OR_RETURN(uint64_t bytes, model->checks().CheckLookup(ids));
  GP_ASSIGN_OR_RETURN(const wire::Rounding rounding, DecodeRounding(request.round_to()));
  if (call->is_preview()) return Proceed(*call);

  // The ids wait with the rows for their room, or two lookups could each hold what the other needs.
  bytes = std::max(bytes, bytes + call->TakeReservation().bytes());
  call->Reserve(bytes, [call, model, &request, rounding, ids = std::move(ids)](Charge granted) {
    const auto fill = [rounding, charge = std::make_shared<Charge>(std::move(granted))](
                          LookupResult& result, Reply& reply) {
      reply.charge = std::move(*charge);
      FillLookup(result, rounding, reply);
    };
    model->Lookup(call->id(), request.worker(), ids, !request.read_only(),
                  AnswerLater<LookupResult>(call, fill));
  });
  return absl::OkStatus();
}

absl::Status Handle(const v1::TakeGradientRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  return Await(*call, model,
               model->TakeGradient(AnswerLater<TakenGradient>(call, FillGradient), call->id()));
}

absl::Status Handle(const v1::AssignRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  GP_ASSIGN_OR_RETURN(NamedTensors values, call->payload().Get(request.variables()));
  if (call->is_preview()) {
    GP_RETURN_IF_ERROR(model->checks().CheckAssign(values));
    return Proceed(*call);
  }
  const auto ends = request.has_step() ? std::optional(request.step()) : std::nullopt;
  GP_ASSIGN_OR_RETURN(const int64_t step,
                      model->Assign(call->id(), ends, std::move(values), call->TakeReservation(),
                                    request.incarnation()));
  return AnswerWith(*call,
                    [&](v1::AnyResponse& message) { message.mutable_assign()->set_step(step); });
}

absl::Status Handle(const v1::EditRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const auto model, FindModel(request.name(), *call));
  EditRequest edit = {.extras = wire::DecodeEach(request.extras()), .worker = request.worker()};
  GP_ASSIGN_OR_RETURN(edit.variables, DecodeEdit(request, call->payload()));
  if (call->is_preview()) {
    GP_RETURN_IF_ERROR(model->checks().CheckEdit(edit.variables));
    return Proceed(*call);
  }
  for (const auto& [name, value] : edit.variables.values) edit.names.push_back(name);
  for (const std::string& name : request.elsewhere()) {
    if (model->variables().contains(name)) edit.names.push_back(name);
  }
  if (request.has_only_at()) edit.only_at = wire::Decode(request.only_at());
  edit.reservation = call->TakeReservation();
  GP_ASSIGN_OR_RETURN(const bool applied, model->Edit(call->id(), std::move(edit)));
  return AnswerWith(
      *call, [&](v1::AnyResponse& message) { message.mutable_edit()->set_applied(applied); });
}

}  // namespace gradpool::server
