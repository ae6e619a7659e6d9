#include "server/routing.h"

#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "server/cluster/leader.h"
#include "server/handlers.h"
#include "server/links.h"

namespace gradpool::server {
namespace {

absl::Status CheckSplit(const Call& call) {
  const Shard mine = call.host().shard;
  if (call.shard() == mine && ModelToSplit(call.request()) != nullptr) return absl::OkStatus();
  if (call.shard() == mine) return InvalidArgument("this method is not one that is split");
  return FailedPrecondition(
      "this is shard %d of %d, but the call is for shard %d of %d. If the cluster has changed, "
      "connect again",
      mine.index, mine.count, call.shard().index, call.shard().count);
}

std::string ExplainGathering(const Host& host, const CallId& call) {
  const auto name = [&](std::string* out, int shard) { *out += host.links->NameOf(shard); };
  return "the call has had no effect, because there is no receipt for it from " +
         absl::StrJoin(host.leader->Missing(call), " or ", name);
}

// Makes the call known to the leader, which will run it again once every part is in.
absl::Status BeginGathering(const CallPtr& call) {
  Host& host = call->host();
  Call::Split& split = call->split();
  const std::string& name = *ModelToSplit(call->request());
  if (call->request().has_open_model()) {
    call->SetSubject("model", name);
    GP_RETURN_IF_ERROR(host.registry.status());
  } else {
    GP_ASSIGN_OR_RETURN(split.model, FindModel(name, *call));
  }
  const auto on_gathered = [call](const cluster::Leader::Gathered& gathered) {
    if (!gathered.failure.ok()) return call->Answer(gathered.failure);
    call->Continue([call, refusal = gathered.refusal] {
      call->split().refusal = refusal;
      call->Resume();
    });
  };
  GP_RETURN_IF_ERROR(
      host.leader->Begin(call->id(), split.model ? split.model->identity() : 0, on_gathered));
  split.on_end = [&host, id = call->id()] { host.leader->End(id); };
  return absl::OkStatus();
}

absl::Status Lead(const CallPtr& call) {
  if (!call->split().on_end) GP_RETURN_IF_ERROR(BeginGathering(call));
  if (call->is_preview()) return Dispatch(call);
  if (!call->was_resumed()) {
    Host& host = call->host();
    call->Suspend(
        {[] { return true; }, [&host, id = call->id()] { return ExplainGathering(host, id); }});
    host.leader->Gather(call->id());
    return absl::OkStatus();
  }
  // These may be stale, a retry or a join, and then what is wrong with their parts does not matter.
  const v1::AnyRequest& request = call->request();
  const bool weighs_refusal = request.has_push() || request.has_step() ||
                              request.has_load_state() || request.has_open_model();
  if (!weighs_refusal) GP_RETURN_IF_ERROR(call->split().refusal);
  return Dispatch(call);
}

}  // namespace

const std::string* ModelToSplit(const v1::AnyRequest& request) {
  using Any = v1::AnyRequest;
  switch (request.method_case()) {
    case Any::kOpenModel:
      return request.open_model().has_spec() ? &request.open_model().name() : nullptr;
    case Any::kPush:
      return &request.push().name();
    case Any::kPull:
      return &request.pull().name();
    case Any::kStep:
      return &request.step().push().name();
    case Any::kLookup:
      return &request.lookup().name();
    case Any::kImportRows:
      return &request.import_rows().name();
    case Any::kExportRows:
      return &request.export_rows().name();
    case Any::kTakeGradient:
      return &request.take_gradient().name();
    case Any::kAssign:
      return &request.assign().name();
    case Any::kGetState:
      return &request.get_state().name();
    case Any::kLoadState:
      return &request.load_state().name();
    default:
      return nullptr;
  }
}

absl::Status Route(const CallPtr& call) {
  const Host& host = call->host();
  if (call->is_split()) {
    GP_RETURN_IF_ERROR(CheckSplit(*call));
    return host.follower ? Follow(call) : Lead(call);
  }
  const v1::AnyRequest& request = call->request();
  if (host.shard.count == 1 || request.has_describe_server()) return Dispatch(call);
  if (host.leader) return ModelToSplit(request) != nullptr ? RefuseUnsplit(call) : Dispatch(call);
  if (request.has_describe_model()) return Follow(call);
  return FailedPrecondition("this is shard %d, and the call belongs on %s", host.shard.index,
                            host.links->NameOf(0));
}

}  // namespace gradpool::server
