// The methods that open, manage, copy and describe a model.
#include <optional>

#include "base/random.h"
#include "base/retry.h"
#include "model/engine/warm_start.h"
#include "server/calls/methods.h"
#include "server/cluster/leader.h"
#include "server/saving/checkpointer.h"
#include "spec/comparison.h"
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
absl::Status Define(Call& call, const ModelSpec& spec, const Findings& found, uint64_t table_bytes,
                    const decltype(Staged::create)& create) {
  Daemon& daemon = call.daemon();
  const v1::OpenModelRequest& request = call.request().open_model();
  const auto create_everywhere = [&]() -> absl::StatusOr<std::optional<Hosted>> {
    GP_RETURN_IF_ERROR(found.refusal);
    // Another model may have taken the room since the part was staged.
    GP_RETURN_IF_ERROR(Engine::CheckRoom(spec, daemon.shard, daemon.runtime.budget, table_bytes));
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

// Puts what PrepareWarmStart has set aside among the pieces, and the rest into `inheritance`.
absl::Status TakeInheritance(Call& call, const ModelSpec& spec, NamedTensors& pieces,
                             Inheritance& inheritance) {
  const v1::OpenModelRequest& request = call.request().open_model();
  std::optional<Inheritance> taken = call.daemon().inheritances->Take(request.warm_start());
  if (!taken) return absl::AbortedError("what was set aside for its warm start is gone");
  inheritance = *std::move(taken);
  const auto differences = CheckJoin(inheritance.target, spec);
  if (!differences.ok() || !differences->empty())
    return InvalidArgument("its warm start was prepared for another definition");
  GP_ASSIGN_OR_RETURN(wire::OptimizerStates moved,
                      wire::Decode(request.optimizer_state(), call.payload()));
  inheritance.optimizer_state.merge(moved);
  for (auto& [name, value] : inheritance.variables) pieces[name] = std::move(value);
  const ModelState state = {.variables = pieces, .optimizer_state = inheritance.optimizer_state};
  return WithContext(Engine::CheckState(spec, call.daemon().shard, state), "its warm start");
}

}  // namespace

OrStaged StageDefinition(const CallPtr& call) {
  const v1::OpenModelRequest& request = call->request().open_model();
  Daemon& daemon = call->daemon();
  struct Definition {
    ModelSpec spec;
    NamedTensors pieces;
    Charge reservation;
    Inheritance inheritance;
  };
  const auto definition = std::make_shared<Definition>();
  auto& [spec, pieces, reservation, inheritance] = *definition;
  GP_ASSIGN_OR_RETURN(spec,
                      wire::Decode(request.spec(), call->is_split() ? nullptr : &call->payload()));
  GP_RETURN_IF_ERROR(Validate(spec));
  GP_ASSIGN_OR_RETURN(pieces, call->is_split() ? call->payload().Get(request.pieces())
                                               : absl::StatusOr<NamedTensors>(spec.variables));
  for (auto& [name, value] : spec.variables) value = Tensor::Outline(value.dtype(), value.shape());
  reservation = call->TakeReservation();

  // A worker that loses the race to create the model must still take its inheritance off the shelf.
  Staged staged = {.decides_previews = request.warm_start() == 0};
  // None of these matters to a worker that joins.
  absl::Status& refusal = staged.part.found.refusal;
  refusal = Engine::CheckPieces(spec, daemon.shard, pieces);
  if (request.warm_start() != 0 && !call->is_only_checked())
    refusal.Update(TakeInheritance(*call, spec, pieces, inheritance));
  refusal.Update(
      Engine::CheckRoom(spec, daemon.shard, daemon.runtime.budget, inheritance.table_bytes));
  staged.create = [&daemon, definition, name = request.name(),
                   is_warm = request.warm_start() != 0](uint64_t identity) {
    auto model = HostedModel::Create(definition->spec, std::move(definition->pieces), identity,
                                     daemon.runtime, daemon.TiesOf(name, identity));
    if (is_warm) model->engine().Inherit(std::move(definition->inheritance));
    // A member begins it once the creation is confirmed.
    if (daemon.member == nullptr) model->engine().CopyInheritedRows();
    definition->reservation.Release();
    return model;
  };
  staged.decide = [call, definition, create = staged.create](const std::shared_ptr<Part>& part) {
    return Define(*call, definition->spec, part->found, definition->inheritance.table_bytes,
                  create);
  };
  return staged;
}

absl::Status Handle(const v1::OpenModelRequest& /*request*/, const CallPtr& call) {
  return AnswerOpened(*call, *call->model());
}

OrStaged Stage(const v1::PrepareWarmStartRequest& request, const CallPtr& call,
               const ModelChecks& /*checks*/) {
  GP_ASSIGN_OR_RETURN(ModelSpec target, wire::Decode(request.spec(), nullptr));
  GP_RETURN_IF_ERROR(Validate(target));
  const auto set_aside = [call](absl::StatusOr<WarmStartShare> planned) {
    if (!planned.ok()) return call->Answer(planned.status());
    WarmStartShare& share = *planned;
    const uint64_t id = share.staying.id;
    call->daemon().inheritances->Put(id, std::move(share.staying));
    v1::PrepareWarmStartResponse& response = *call->reply().message.mutable_prepare_warm_start();
    wire::Encode(share.moving, call->reply().payload, *response.mutable_moving());
    response.mutable_copied()->Assign(share.report.copied.begin(), share.report.copied.end());
    wire::Encode(share.report.not_copied, *response.mutable_not_copied());
    call->AnswerConfirmed(absl::OkStatus());
  };
  const Cargo::SetAside what = {request.id(), std::move(target)};
  Part part = StageSetAside(call->model()->engine(), call->daemon().shard, what, set_aside);
  part.cargo = CargoOf(*call, what);
  return Staged{std::move(part), Submitter(call, input::Serve())};
}

absl::Status Handle(const v1::SetHyperparametersRequest& request, const CallPtr& call) {
  return Submit(call, input::SetHyperparameters{wire::Decode(request.hyperparameters())});
}

absl::Status Handle(const v1::ReconfigureRequest& request, const CallPtr& call) {
  const std::vector<std::string> names(request.names().begin(), request.names().end());
  if (!request.table().empty()) {
    GP_ASSIGN_OR_RETURN(const Table values, wire::Decode(request.options()));
    return Submit(call, input::ReconfigureTable{request.table(), values, names});
  }
  GP_ASSIGN_OR_RETURN(const Settings values, wire::Decode(request.settings()));
  return Submit(call, input::Reconfigure{values, names});
}

absl::Status Handle(const v1::DescribeModelRequest& request, const CallPtr& call) {
  ModelInfo info = call->model()->Info();
  info.name = request.name();
  wire::Encode(info, *call->reply().message.mutable_describe_model()->mutable_info());
  return Answered(*call);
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
