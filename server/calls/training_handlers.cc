// The methods that a model's workers call at every step.
#include <algorithm>
#include <optional>
#include <set>

#include "base/text/text.h"
#include "model/sizes.h"
#include "server/calls/methods.h"
#include "server/calls/table_handlers.h"
#include "spec/hyperparameters.h"
#include "wire/frames/gradients.h"
#include "wire/messages/messages.h"

namespace gradpool::server {
namespace {

input::Push DecodePush(const v1::PushRequest& request, const Call& call) {
  return {.worker = request.worker(),
          .stamp = {request.incarnation(), request.local_step()},
          .weight = request.has_weight() ? request.weight() : 1,
          .riders = {wire::Decode(request.hyperparameters()), wire::Decode(request.scheduled()),
                     wire::DecodeEach(request.extras())},
          .batches = wire::DecodeEach(request.batches()),
          .digest = request.digest(),
          .revision = request.has_revision() ? std::optional(request.revision()) : std::nullopt,
          .is_preview = call.is_preview(),
          .changes = static_cast<ChangesWanted>(request.changes())};
}

// Moves the push's deposits into the bundle, and their memory into the reservation.
absl::Status TakeDeposits(const v1::PushRequest& request, const Daemon& daemon, Bundle& bundle,
                          Charge& reservation) {
  for (const uint64_t id : request.deposits()) {
    std::optional<Deposit> deposit = daemon.deposits->Take(id);
    if (!deposit) return absl::AbortedError("a deposit that the push names is gone");
    bundle.gradients.merge(deposit->gradients);
    if (!deposit->gradients.empty())
      return InvalidArgument("the push has %s twice", QuoteKeys(deposit->gradients));
    bundle.is_rounded |= deposit->is_rounded;
    bundle.is_lent = false;
    reservation = daemon.runtime.budget.Hold(reservation.bytes() + deposit->reservation.bytes());
  }
  return absl::OkStatus();
}

absl::StatusOr<Part> StageGradients(const v1::PushRequest& request, Call& call,
                                    const ModelChecks& checks) {
  if (!v1::Changes_IsValid(request.changes()))
    return InvalidArgument("changes is %d, which is unknown", request.changes());
  Bundle bundle = {.worker = request.worker(),
                   .weight = request.has_weight() ? request.weight() : 1,
                   .metrics = wire::Decode(request.metrics()),
                   .is_rounded = request.rounded()};
  GP_ASSIGN_OR_RETURN(bundle.gradients, wire::DecodeGradients(request, call.payload()));
  // Unpacked gradients are the server's own memory, which it must not keep uncounted.
  bundle.is_lent =
      call.payload().is_lent() && std::ranges::none_of(request.gradients(), [](const auto& entry) {
        return wire::IsPacked(entry.second);
      });
  Charge reservation = call.TakeReservation();
  const absl::Status taken = call.is_only_checked()
                                 ? absl::OkStatus()
                                 : TakeDeposits(request, call.daemon(), bundle, reservation);
  Part part = Engine::StagePush(std::move(bundle), std::move(reservation), checks,
                                call.daemon().runtime.executor);
  // As a refusal it comes after the verdict on a retry, whose first attempt took the deposits.
  part.found.refusal.Update(taken);
  if (!call.is_only_checked()) call.model()->engine().ReserveGrowth(part);
  return part;
}

void EncodeVerdict(const PushVerdict& verdict, v1::PushResponse& response) {
  response.set_accepted(verdict.accepted);
  response.set_step(verdict.step);
  response.set_incarnation(verdict.incarnation);
  response.set_stale_streak(verdict.stale_streak);
  response.set_warning(verdict.warning);
  response.set_has_target_weight(verdict.has_target_weight);
  wire::EncodeEach(verdict.batches, *response.mutable_batches());
}

v1::PullResponse& PullIn(Reply& reply, const Call& call) {
  return call.request().has_step() ? *reply.message.mutable_step()->mutable_pull()
                                   : *reply.message.mutable_pull();
}

void EncodeAdded(const Version& version, wire::PayloadWriter& payload, v1::PullResponse& response) {
  response.set_has_changes(true);
  for (const auto& [name, added] : version.changes->added) {
    v1::Gradient& message = (*response.mutable_added())[name];
    if (const auto* packed = std::get_if<Int4Blocks>(&added)) {
      wire::Encode(*packed, version.variables.at(name).shape(), payload, message);
    } else {
      payload.Put(std::get<Tensor>(added), message);
    }
  }
}

// Returns what writes the variables that a PullRequest or a StepRequest wants, in the form that it
// wants.
template <typename Request>
absl::StatusOr<std::function<absl::Status(Share&, Reply&)>> VariablesFor(const Request& request,
                                                                         const CallPtr& call) {
  const std::shared_ptr<const ModelSpec>& spec = call->model()->engine().spec();
  for (const std::string& name : request.names()) {
    if (spec->variables.contains(name)) continue;
    return InvalidArgument("there is no variable %s; the variables are %s", Quote(name),
                           QuoteKeys(spec->variables));
  }
  GP_ASSIGN_OR_RETURN(const wire::Rounding round_to, DecodeRounding(request.round_to()));
  return [&request, &call = *call, spec, round_to](Share& share, Reply& reply) {
    std::set<std::string_view> names(request.names().begin(), request.names().end());
    wire::PayloadWriter& payload = reply.payload;
    const bool as_list = request.as_list() && payload.mode() == wire::PayloadWriter::Mode::kPayload;
    auto [version, loan] = share.Read();
    v1::PullResponse& response = PullIn(reply, call);
    response.set_step(version->step);
    response.set_incarnation(version->incarnation);
    wire::Encode(*version, *response.mutable_summary());
    // A payload either borrows all its tensors or holds them all, and pages must be held.
    if (call.request().pull().tables().empty()) payload.Borrow(std::move(loan));
    if (version->changes && call.request().step().push().changes() != v1::CHANGES_UNSPECIFIED) {
      names.insert(version->changes->replaced.begin(), version->changes->replaced.end());
      EncodeAdded(*version, payload, response);
    }
    for (const auto& [name, tensor] : version->variables) {
      if (request.only_named() && !names.contains(name)) continue;
      const wire::Rounding rounding =
          round_to && spec->buffers.contains(name) ? std::nullopt : round_to;
      as_list ? payload.Put(name, tensor, *response.mutable_variable_list(), rounding)
              : payload.Put(tensor, (*response.mutable_variables())[name], rounding);
    }
    return absl::OkStatus();
  };
}

}  // namespace

OrStaged Stage(const v1::PushRequest& request, const CallPtr& call, const ModelChecks& checks) {
  GP_ASSIGN_OR_RETURN(Part part, StageGradients(request, *call, checks));
  const auto fill = [is_step = call->request().has_step()](const PushVerdict& verdict,
                                                           Reply& reply) {
    v1::AnyResponse& any = reply.message;
    EncodeVerdict(verdict, is_step ? *any.mutable_step()->mutable_push() : *any.mutable_push());
  };
  return Staged{std::move(part), Submitter(call, DecodePush(request, *call), fill),
                /*decides_previews=*/true};
}

absl::Status Handle(const v1::DepositRequest& request, const CallPtr& call) {
  const Daemon& daemon = call->daemon();
  daemon.deposits->Take(request.replaces());
  std::optional<Charge> room = daemon.runtime.budget.TryLend(call->tensor_bytes());
  if (!room) return absl::AbortedError("--max-memory leaves no room to keep a deposit");
  if (call->is_preview()) return Proceed(*call);
  GP_ASSIGN_OR_RETURN(NamedGradients gradients,
                      wire::DecodeGradients(request.push(), call->payload()));
  daemon.deposits->Put(request.id(), {std::move(gradients), request.push().rounded(),
                                      call->TakeReservation(), *std::move(room)});
  return Answered(*call);
}

absl::Status Handle(const v1::ReportRequest& request, const CallPtr& call) {
  return Submit(call,
                input::Report{request.worker(),
                              {request.incarnation(), request.local_step()},
                              request.weight(),
                              wire::DecodeEach(request.batches())},
                [](const input::Report::Answer& answer, Reply& reply) {
                  reply.message.mutable_report()->set_is_enough(answer.is_enough);
                  wire::EncodeEach(answer.batches,
                                   *reply.message.mutable_report()->mutable_batches());
                });
}

OrStaged Stage(const v1::StepRequest& request, const CallPtr& call, const ModelChecks& checks) {
  GP_ASSIGN_OR_RETURN(auto variables, VariablesFor(request, call));
  // The other shards have no part to read into yet, so all that can be given is the verdict.
  if (call->is_split() && call->is_preview()) return Stage(request.push(), call, checks);
  GP_ASSIGN_OR_RETURN(Part part, StageGradients(request.push(), *call, checks));
  part.serve = ServeWith(call, std::move(variables));
  const auto fill = [](const Tidings& tidings, Reply& reply) {
    v1::StepResponse& response = *reply.message.mutable_step();
    EncodeVerdict(tidings.verdict, *response.mutable_push());
    wire::Encode(tidings.news, *response.mutable_pull()->mutable_news());
  };
  input::Step step = {DecodePush(request.push(), *call), wire::Decode(request.since())};
  return Staged{
      std::move(part),
      Submitter(call, std::move(step), fill,
                "the push has been received, so go on with pull(min_step) and do not repeat it; "),
      /*decides_previews=*/true};
}

OrStaged Stage(const v1::PullRequest& request, const CallPtr& call, const ModelChecks& checks) {
  GP_ASSIGN_OR_RETURN(auto variables, VariablesFor(request, call));
  const auto fill = [](const Tidings& tidings, Reply& reply) {
    wire::Encode(tidings.news, *reply.message.mutable_pull()->mutable_news());
  };
  input::Pull pull = {call->Worker(request.worker()), request.min_step(),
                      wire::Decode(request.since())};
  Staged::Decide decide = Submitter(call, std::move(pull), fill,
                                    absl::StrFormat("step %d is wanted, but ", request.min_step()));
  if (request.tables().empty())
    return Staged{{.serve = ServeWith(call, std::move(variables))}, std::move(decide)};

  GP_ASSIGN_OR_RETURN(const Pages pages, Pages::Of(request, checks, call->daemon().runtime.budget));
  const auto write = [variables, pages](Share& share, Reply& reply) {
    variables(share, reply).IgnoreError();
    pages.Write(share.parameters(), reply);
  };
  const auto size_of = [pages, call](const Parameters& parameters) {
    const v1::PullRequest& request = call->request().pull();
    uint64_t bytes = pages.Bytes(parameters);
    const std::set<std::string_view> names(request.names().begin(), request.names().end());
    for (const auto& [name, tensor] : parameters.variables())
      bytes += !request.only_named() || names.contains(name) ? tensor.byte_size() : 0;
    return bytes;
  };
  return StageCopy(call, size_of, write, decide);
}

OrStaged Stage(const v1::TakeGradientRequest& /*request*/, const CallPtr& call,
               const ModelChecks& /*checks*/) {
  const auto fill = [](const Share& share, Reply& reply) {
    const TakenGradient gradient = share.gradient();
    v1::TakeGradientResponse& response = *reply.message.mutable_take_gradient();
    response.set_step(gradient.step);
    response.set_incarnation(gradient.incarnation);
    wire::Encode(gradient, *response.mutable_summary());
    reply.payload.Put(gradient.gradients, *response.mutable_gradients());
    return absl::OkStatus();
  };
  return Staged{{.serve = ServeWith(call, fill)}, Submitter(call, input::TakeGradient())};
}

OrStaged Stage(const v1::AssignRequest& request, const CallPtr& call, const ModelChecks& checks) {
  if (const std::optional<Optimizer>& optimizer = checks.layout().spec().optimizer) {
    return FailedPrecondition(
        "assign is for a model with no optimizer, and this one has %s; use load_state_dict",
        OptimizerName(optimizer->kind));
  }
  GP_ASSIGN_OR_RETURN(NamedTensors values, call->payload().Get(request.variables()));
  GP_RETURN_IF_ERROR(checks.CheckAssign(values));
  const input::Assign assign = {request.has_step() ? std::optional(request.step()) : std::nullopt,
                                request.incarnation()};
  Cargo cargo = CargoOf(*call, Cargo::Assigned{values});
  Part part = Engine::StageAssign(std::move(values), call->TakeReservation());
  part.cargo = std::move(cargo);
  return Staged{std::move(part), Submitter(call, assign, [](int64_t step, Reply& reply) {
                  reply.message.mutable_assign()->set_step(step);
                })};
}

OrStaged Stage(const v1::EditRequest& request, const CallPtr& call, const ModelChecks& checks) {
  VariableEdit variables;
  GP_ASSIGN_OR_RETURN(variables.values, call->payload().Get(request.variables()));
  GP_ASSIGN_OR_RETURN(variables.masks, call->payload().Get(request.masks()));
  GP_RETURN_IF_ERROR(checks.CheckEdit(variables));
  input::Edit edit = {.extras = wire::DecodeEach(request.extras()), .worker = request.worker()};
  for (const auto& [name, value] : variables.values) edit.names.push_back(name);
  for (const std::string& name : request.elsewhere()) {
    if (call->model()->engine().spec()->variables.contains(name)) edit.names.push_back(name);
  }
  if (request.has_only_at()) edit.only_at = wire::Decode(request.only_at());
  Cargo cargo = CargoOf(*call, variables);
  Part part = Engine::StageEdit(std::move(variables), call->TakeReservation());
  part.cargo = std::move(cargo);
  return Staged{std::move(part), Submitter(call, std::move(edit), [](bool applied, Reply& reply) {
                  reply.message.mutable_edit()->set_applied(applied);
                })};
}

}  // namespace gradpool::server
