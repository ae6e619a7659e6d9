// What a follower does with its part of a split call: it checks it, and readies it for shard 0.
#include <utility>

#include "base/retry.h"
#include "server/calls/handlers.h"
#include "server/calls/replies.h"
#include "server/calls/routing.h"
#include "server/cluster/follower.h"
#include "server/network/links.h"
#include "spec/validation.h"
#include "wire/messages/messages.h"

namespace gradpool::server {
namespace {

using cluster::Part;

// Only shard 0 frees parts, so none is taken once it has been silent for this long.
constexpr absl::Duration kSilenceThatStopsStaging = absl::Seconds(5);

// A task that answers with the failure, or with what `fill(Store&, Reply&)` writes.
template <typename Fill>
Engine::Task Serve(const CallPtr& call, Fill fill) {
  return [call, fill = std::move(fill)](const absl::StatusOr<Store*>& store) {
    auto reply = call->NewReply();
    const absl::Status status = store.ok() ? fill(**store, *reply) : store.status();
    status.ok() ? call->Answer(std::move(reply)) : call->Answer(status);
  };
}

absl::Status Ready(const v1::OpenModelRequest& request, const CallPtr& call, Part& part) {
  const Host& host = call->host();
  GP_ASSIGN_OR_RETURN(ModelSpec spec, wire::Decode(request.spec(), nullptr));
  GP_RETURN_IF_ERROR(Validate(spec));
  GP_ASSIGN_OR_RETURN(NamedTensors pieces, call->payload().Get(request.pieces()));
  GP_RETURN_IF_ERROR(Engine::CheckPieces(spec, host.shard, pieces));
  GP_RETURN_IF_ERROR(Engine::ChargeFor(spec, host.shard, host.runtime.budget).status());
  part.creation = {request.name(), std::move(spec), {std::move(pieces), call->TakeReservation()}};
  return absl::OkStatus();
}

absl::Status Ready(const v1::PushRequest& request, const CallPtr& call, Part& part) {
  Engine& engine = *part.share.engine;
  GP_ASSIGN_OR_RETURN(Bundle bundle, DecodeBundle(request, call->payload()));
  Engine::Core::Offer offer = engine.core().Check(std::move(bundle), call->TakeReservation());
  GP_RETURN_IF_ERROR(offer.shape.status());
  const uint64_t growth = offer.gradient.growth = engine.GrowthOf(offer.gradient.gradients);
  GP_RETURN_IF_ERROR(engine.CheckGrowth(growth));
  if (growth > 0) {
    GP_ASSIGN_OR_RETURN(part.growth,
                        call->host().runtime.budget.Store(growth, 0, "a push that creates rows"));
  }
  part.push = std::move(offer);
  return absl::OkStatus();
}

absl::Status Ready(const v1::StepRequest& request, const CallPtr& call, Part& part) {
  GP_ASSIGN_OR_RETURN(Wanted wanted, Wanted::Decode(request, *part.share.engine->spec()));
  part.serve = Serve(call, [wanted = std::move(wanted)](Store& store, Reply& reply) {
    Reading reading = store.Read();
    FillPull(reading, wanted, reply.payload, *reply.message.mutable_step()->mutable_pull());
    return absl::OkStatus();
  });
  return Ready(request.push(), call, part);
}

absl::Status Ready(const v1::PullRequest& request, const CallPtr& call, Part& part) {
  GP_ASSIGN_OR_RETURN(Wanted wanted, Wanted::Decode(request, *part.share.engine->spec()));
  part.serve = Serve(call, [wanted = std::move(wanted)](Store& store, Reply& reply) {
    Reading reading = store.Read();
    FillPull(reading, wanted, reply.payload, *reply.message.mutable_pull());
    return absl::OkStatus();
  });
  return absl::OkStatus();
}

// A read cannot wait for memory once it has been decided, so a follower counts it beyond the limit.
// Shard 0 waits for room for its own share first, and that holds back the others too.
absl::Status Ready(const v1::LookupRequest& request, const CallPtr& call, Part& part) {
  GP_ASSIGN_OR_RETURN(NamedTensors ids, call->payload().Get(request.ids()));
  GP_ASSIGN_OR_RETURN(part.bytes, part.share.engine->checks().CheckLookup(ids));
  MemoryBudget& budget = call->host().runtime.budget;
  GP_RETURN_IF_ERROR(budget.CheckCouldReserve(part.bytes));
  GP_ASSIGN_OR_RETURN(const wire::Rounding rounding, DecodeRounding(request.round_to()));
  part.serve = Serve(call, [&budget, id = call->id(), ids = std::move(ids), bytes = part.bytes,
                            rounding, create = !request.read_only()](Store& store, Reply& reply) {
    reply.charge = budget.Hold(bytes);
    const absl::StatusOr<LookupResult> result = store.Lookup(id, ids, create);
    if (result.ok()) FillLookup(*result, rounding, reply);
    return result.status();
  });
  call->TakeReservation();
  return absl::OkStatus();
}

absl::Status Ready(const v1::ImportRowsRequest& request, const CallPtr& call, Part& part) {
  const Parameters& checks = part.share.engine->checks();
  GP_ASSIGN_OR_RETURN(TableRows rows, wire::Decode(request.rows(), call->payload()));
  GP_RETURN_IF_ERROR(checks.CheckImport(request.table(), rows));
  GP_ASSIGN_OR_RETURN(Charge room, checks.ReserveForImport(request.table(), rows));
  part.bytes = rows.values.byte_size();
  const auto held = std::make_shared<Charged<TableRows>>(std::move(rows), call->TakeReservation());
  part.serve =
      Serve(call, [id = call->id(), table = request.table(), held,
                   room = std::make_shared<Charge>(std::move(room))](Store& store, Reply& reply) {
        room->Release();
        reply.message.mutable_import_rows();
        return store.Import(id, table, held->value);
      });
  return absl::OkStatus();
}

absl::Status Ready(const v1::ExportRowsRequest& request, const CallPtr& call, Part& part) {
  GP_ASSIGN_OR_RETURN(const auto what, DecodeExport(request, part.share.engine->checks()));
  part.bytes = Engine::kMuchWork;
  part.serve =
      Serve(call, [&budget = call->host().runtime.budget, what](Store& store, Reply& reply) {
        GP_RETURN_IF_ERROR(budget.CheckCouldReserve(store.parameters().ExportBytes(what)));
        Charged<TableRows> rows = store.Export(what);
        FillRows(rows, reply);
        return absl::OkStatus();
      });
  return absl::OkStatus();
}

absl::Status Ready(const v1::GetStateRequest& /*request*/, const CallPtr& call, Part& part) {
  part.bytes = Engine::kMuchWork;
  part.serve = Serve(call, [&budget = call->host().runtime.budget](Store& store, Reply& reply) {
    GP_RETURN_IF_ERROR(budget.CheckCouldReserve(store.parameters().StateBytes()));
    Charged<ModelState> state = store.State();
    FillState(state, reply);
    return absl::OkStatus();
  });
  return absl::OkStatus();
}

absl::Status Ready(const v1::TakeGradientRequest& /*request*/, const CallPtr& call, Part& part) {
  part.serve = Serve(call, [](Store& store, Reply& reply) {
    FillGradient(store.gradient(), reply);
    return absl::OkStatus();
  });
  return absl::OkStatus();
}

absl::Status Ready(const v1::AssignRequest& request, const CallPtr& call, Part& part) {
  GP_ASSIGN_OR_RETURN(NamedTensors values, call->payload().Get(request.variables()));
  GP_RETURN_IF_ERROR(part.share.engine->checks().CheckAssign(values));
  part.assignment =
      std::make_shared<Charged<NamedTensors>>(std::move(values), call->TakeReservation());
  return absl::OkStatus();
}

absl::Status Ready(const v1::EditRequest& request, const CallPtr& call, Part& part) {
  GP_ASSIGN_OR_RETURN(VariableEdit edit, DecodeEdit(request, call->payload()));
  GP_RETURN_IF_ERROR(part.share.engine->checks().CheckEdit(edit));
  part.edit = std::make_shared<Charged<VariableEdit>>(std::move(edit), call->TakeReservation());
  return absl::OkStatus();
}

absl::Status Ready(const v1::LoadStateRequest& request, const CallPtr& call, Part& part) {
  GP_ASSIGN_OR_RETURN(ModelState state, wire::Decode(request.state(), call->payload()));
  part.state_step = state.step;
  GP_ASSIGN_OR_RETURN(part.state, part.share.engine->checks().Prepare(std::move(state)));
  return absl::OkStatus();
}

absl::Status ReadyForModel(const CallPtr& call, Part& part) {
  using Any = v1::AnyRequest;
  const Any& request = call->request();
  switch (request.method_case()) {
    case Any::kPush:
      return Ready(request.push(), call, part);
    case Any::kStep:
      return Ready(request.step(), call, part);
    case Any::kPull:
      return Ready(request.pull(), call, part);
    case Any::kLookup:
      return Ready(request.lookup(), call, part);
    case Any::kImportRows:
      return Ready(request.import_rows(), call, part);
    case Any::kExportRows:
      return Ready(request.export_rows(), call, part);
    case Any::kGetState:
      return Ready(request.get_state(), call, part);
    case Any::kTakeGradient:
      return Ready(request.take_gradient(), call, part);
    case Any::kAssign:
      return Ready(request.assign(), call, part);
    case Any::kEdit:
      return Ready(request.edit(), call, part);
    default:
      return Ready(request.load_state(), call, part);
  }
}

absl::Status DescribeShare(const std::string& name, Call& call) {
  call.SetSubject("model", name);
  GP_ASSIGN_OR_RETURN(const cluster::Share share, call.host().follower->Find(name));
  if (share.engine == nullptr) return absl::NotFoundError("this shard has no share of it");
  return AnswerWith(call, [&](v1::AnyResponse& message) {
    Describe(name, *share.engine, *message.mutable_describe_model()->mutable_info());
  });
}

}  // namespace

absl::Status Follow(const CallPtr& call) {
  const v1::AnyRequest& request = call->request();
  if (request.has_describe_model()) return DescribeShare(request.describe_model().name(), *call);

  cluster::Follower& follower = *call->host().follower;
  const auto on_end = [&](bool was_staged) {
    call->split().on_end = [&follower, id = call->id(), was_staged] {
      follower.Withdraw(id, was_staged);
    };
  };
  on_end(/*was_staged=*/false);
  const std::string& name = *ModelToSplit(request);
  call->SetSubject("model", name);
  GP_ASSIGN_OR_RETURN(cluster::Share share, follower.Find(name));
  if (!call->host().links->Trouble(kSilenceThatStopsStaging).empty()) {
    return Retryable(absl::UnavailableError("it is cut off"));
  }
  if (call->is_preview()) {
    follower.Begin(call->id());
    return Proceed(*call);
  }

  // What is wrong is for shard 0 to report, which may have a reason that comes first.
  Part part = {.digest = DigestOf(request), .closed = AnswerEmpty(call)};
  if (request.has_open_model()) {
    part.refusal = Ready(request.open_model(), call, part);
  } else if (share.engine != nullptr) {
    part.share = std::move(share);
    part.refusal = ReadyForModel(call, part);
  }
  GP_RETURN_IF_ERROR(follower.Stage(call->id(), std::move(part)));
  on_end(/*was_staged=*/true);
  return absl::OkStatus();
}

}  // namespace gradpool::server
