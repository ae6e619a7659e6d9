// The methods that open, manage, copy and describe a model.
#include <optional>

#include "base/random.h"
#include "base/retry.h"
#include "server/calls/methods.h"
#include "server/cluster/leader.h"
#include "server/saving/checkpointer.h"
#include "spec/validation.h"
#include "wire/messages/messages.h"

namespace gradpool::server {
namespace {

absl::Status AnswerOpened(Call& call, const HostedModel& model) {
  v1::OpenModelResponse& response = *call.reply().message.mutable_open_model();
  const ModelSpec spec = model.Inspect([&](const Job& job) {
    response.set_incarnation(job.incarnation);
    response.set_step(job.published);
    response.set_origin(job.origin);
    return job.CurrentSpec();
  });
  wire::Encode(spec, nullptr, *response.mutable_spec());
  return Answered(call);
}

// Joins the model of this name, and if there is none has every shard create its share first.
absl::Status Define(Call& call, const ModelSpec& spec, const Findings& found,
                    const decltype(Staged::create)& create) {
  Daemon& daemon = call.daemon();
  const v1::OpenModelRequest& request = call.request().open_model();
  const auto create_everywhere = [&]() -> absl::StatusOr<std::optional<Hosted>> {
    GP_RETURN_IF_ERROR(found.refusal);
    // Another model may have taken the room since the part was staged.
    GP_RETURN_IF_ERROR(Engine::CheckRoom(spec, daemon.shard, daemon.runtime.budget));
    if (call.is_preview()) return std::nullopt;
    if (!daemon.leader->Missing(call.id()).empty())
      return Retryable(absl::UnavailableError("the cluster has recovered since the call began"));
    const uint64_t identity = RandomId();
    if (daemon.member == nullptr) daemon.leader->AnnounceCreation(identity, call.id());
    return daemon.Created(request.name(), call.id(), create(identity));
  };
  GP_ASSIGN_OR_RETURN(const auto opened,
                      daemon.registry.Open(request.name(), call.id(), create_everywhere));
  if (!opened) return Proceed(call);
  GP_RETURN_IF_ERROR(CheckCreated(*opened, request.must_create()));
  GP_ASSIGN_OR_RETURN(const auto model, AsModel(opened->hosted));
  if (opened->created) daemon.checkpointer->Soon();
  GP_ASSIGN_OR_RETURN(const std::vector<std::string> warnings,
                      model->Ask({}, input::Join{request.worker(), spec, request.update()}));
  v1::OpenModelResponse& response = *call.reply().message.mutable_open_model();
  response.set_created(opened->created);
  response.mutable_warnings()->Assign(warnings.begin(), warnings.end());
  return AnswerOpened(call, *model);
}

// A read that copies `size_of(const Parameters&)` bytes, by `copy(const Share&, Reply&)`.
template <typename SizeOf, typename Copy>
Staged StageCopy(const CallPtr& call, const SizeOf& size_of, const Copy& copy,
                 const Staged::Decide& decide) {
  const auto serve = ServeWith(call, [&call = *call, size_of, copy](Share& share, Reply& reply) {
    const uint64_t bytes = size_of(share.parameters());
    GP_RETURN_IF_ERROR(call.CheckCouldReserve(bytes));
    call.CountReply(bytes);
    copy(share, reply);
    return absl::OkStatus();
  });
  const auto measure_first = [call, size_of, decide](const std::shared_ptr<Part>& part) {
    Engine& engine = call->model()->engine();
    engine.WithShare(
        [=](const absl::StatusOr<Share*>& share) {
          if (!share.ok()) return call->Answer(share.status());
          call->Run(
              std::bind_front(WithRoomFor(call, size_of((*share)->parameters()), decide), part));
        },
        Engine::kMuchWork);
    engine.strand().Drain();
    return absl::OkStatus();
  };
  return {{.serve = serve, .serve_bytes = Engine::kMuchWork}, measure_first};
}

}  // namespace

OrStaged StageDefinition(const CallPtr& call) {
  const v1::OpenModelRequest& request = call->request().open_model();
  Daemon& daemon = call->daemon();
  struct Definition {
    ModelSpec spec;
    NamedTensors pieces;
    Charge reservation;
  };
  const auto definition = std::make_shared<Definition>();
  auto& [spec, pieces, reservation] = *definition;
  GP_ASSIGN_OR_RETURN(spec,
                      wire::Decode(request.spec(), call->is_split() ? nullptr : &call->payload()));
  GP_RETURN_IF_ERROR(Validate(spec));
  GP_ASSIGN_OR_RETURN(pieces, call->is_split() ? call->payload().Get(request.pieces())
                                               : absl::StatusOr<NamedTensors>(spec.variables));
  for (auto& [name, value] : spec.variables) value = Tensor::Outline(value.dtype(), value.shape());
  reservation = call->TakeReservation();

  Staged staged = {.decides_previews = true};
  // Neither matters to a worker that joins.
  staged.part.found.refusal = Engine::CheckPieces(spec, daemon.shard, pieces);
  staged.part.found.refusal.Update(Engine::CheckRoom(spec, daemon.shard, daemon.runtime.budget));
  staged.create = [&daemon, definition, name = request.name()](uint64_t identity) {
    auto model = HostedModel::Create(definition->spec, std::move(definition->pieces), identity,
                                     daemon.runtime, daemon.TiesOf(name, identity));
    definition->reservation.Release();
    return model;
  };
  staged.decide = [call, definition, create = staged.create](const std::shared_ptr<Part>& part) {
    return Define(*call, definition->spec, part->found, create);
  };
  return staged;
}

absl::Status Handle(const v1::OpenModelRequest& /*request*/, const CallPtr& call) {
  return AnswerOpened(*call, *call->model());
}

absl::Status Handle(const v1::SetHyperparametersRequest& request, const CallPtr& call) {
  return Submit(call, input::SetHyperparameters{wire::Decode(request.hyperparameters())});
}

absl::Status Handle(const v1::ReconfigureRequest& request, const CallPtr& call) {
  GP_ASSIGN_OR_RETURN(const Settings values, wire::Decode(request.settings()));
  return Submit(call, input::Reconfigure{values, {request.names().begin(), request.names().end()}});
}

absl::Status Handle(const v1::DescribeModelRequest& request, const CallPtr& call) {
  ModelInfo info = call->model()->Info();
  info.name = request.name();
  wire::Encode(info, *call->reply().message.mutable_describe_model()->mutable_info());
  return Answered(*call);
}

OrStaged Stage(const v1::ImportRowsRequest& request, const CallPtr& call,
               const ModelChecks& checks) {
  const auto held = std::make_shared<std::tuple<TableRows, Charge, Charge>>();
  auto& [rows, reservation, room] = *held;
  GP_ASSIGN_OR_RETURN(rows, wire::Decode(request.rows(), call->payload()));
  GP_RETURN_IF_ERROR(checks.CheckImport(request.table(), rows));
  reservation = call->TakeReservation();
  // One daemon must not run out of room once others have made their parts of the import.
  if ((call->is_split() || call->daemon().member != nullptr) && !call->is_only_checked()) {
    GP_ASSIGN_OR_RETURN(room,
                        call->model()->engine().checks().ReserveForImport(request.table(), rows));
  }
  const auto import = [held, id = call->id(), &table = request.table()](Share& share, Reply&) {
    std::get<2>(*held).Release();
    return share.Import(id, table, std::get<TableRows>(*held));
  };
  return Staged{{.serve = ServeWith(call, import),
                 .serve_bytes = rows.values.byte_size(),
                 .cargo = CargoOf(*call, Cargo::Imported{request.table(), rows})},
                Submitter(call, input::Serve())};
}

OrStaged Stage(const v1::ExportRowsRequest& request, const CallPtr& call,
               const ModelChecks& checks) {
  const int64_t parts = request.has_parts() ? request.parts() : 1;
  GP_RETURN_IF_ERROR(checks.CheckExport(request.table(), request.part(), parts));
  const Parameters::Export what = {request.table(), static_cast<uint64_t>(request.part()),
                                   static_cast<uint64_t>(parts), request.with_state()};
  return StageCopy(
      call, [what](const Parameters& parameters) { return parameters.ExportBytes(what); },
      [what](const Share& share, Reply& reply) {
        wire::Encode(share.parameters().Rows(what), reply.payload,
                     *reply.message.mutable_export_rows()->mutable_rows());
      },
      Submitter(call, input::Serve()));
}

OrStaged Stage(const v1::GetStateRequest& request, const CallPtr& call,
               const ModelChecks& /*checks*/) {
  // The job's half of the state is written first, and then the share's.
  const auto fill = [](const ModelState& half, Reply& reply) {
    wire::Encode(half, reply.payload, *reply.message.mutable_get_state()->mutable_state());
  };
  return StageCopy(
      call, std::mem_fn(&Parameters::StateBytes),
      [fill](const Share& share, Reply& reply) { fill(share.State(), reply); },
      Submitter(call, input::GetState{request.worker()}, fill));
}

OrStaged Stage(const v1::LoadStateRequest& request, const CallPtr& call,
               const ModelChecks& checks) {
  GP_ASSIGN_OR_RETURN(ModelState state, wire::Decode(request.state(), call->payload()));
  if (call->is_only_checked()) {
    GP_RETURN_IF_ERROR(checks.CheckState(state));
    return Staged();
  }
  input::Load load = {{.step = state.step,
                       .hyperparameters = std::exchange(state.hyperparameters, {}),
                       .data = std::exchange(state.data, {}),
                       .claims = std::exchange(state.claims, {}),
                       .extras = std::exchange(state.extras, {})},
                      RandomId()};
  Cargo cargo = CargoOf(*call, state);
  Part part = call->model()->engine().StageLoad(std::move(state));
  part.cargo = std::move(cargo);
  return Staged{std::move(part), Submitter(call, std::move(load))};
}

}  // namespace gradpool::server
