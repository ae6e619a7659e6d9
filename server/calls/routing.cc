#include "server/calls/routing.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/scramble.h"
#include "server/calls/handlers.h"
#include "server/cluster/leader.h"
#include "server/network/links.h"

namespace gradpool::server {
namespace {

absl::Status CheckShard(Shard mine, Shard wanted) {
  if (wanted == mine || wanted == Shard()) return absl::OkStatus();
  const std::string fact =
      absl::StrFormat("this is shard %d of %d, but the call is for shard %d of %d", mine.index,
                      mine.count, wanted.index, wanted.count);
  if (wanted.count == mine.count) return absl::OutOfRangeError(fact);
  return FailedPrecondition(
      "%s. Give every shard the same --shards, and if that has changed, connect again", fact);
}

std::string ExplainGathering(const Host& host, const CallId& call) {
  const auto name = [&](std::string* out, int shard) { *out += host.links->NameOf(shard); };
  return absl::StrFormat(
      "there is no receipt from %s, so %s", absl::StrJoin(host.leader->Missing(call), " or ", name),
      call.attempt == 0 ? "the call has had no effect"
                        : "only an earlier attempt of the call can have counted");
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
    call->Continue([call, gathered] {
      call->split().refusal = gathered.refusal;
      call->split().size = gathered.size;
      call->Resume();
    });
  };
  GP_RETURN_IF_ERROR(host.leader->Begin(call->id(), split.model ? split.model->identity() : 0,
                                        DigestOf(call->request()), on_gathered));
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

uint64_t DigestOf(const v1::AnyRequest& request) {
  const v1::PushRequest& push = request.has_step() ? request.step().push() : request.push();
  std::string facts =
      absl::StrFormat("%d %a %d %s", request.method_case(), push.has_weight() ? push.weight() : 1,
                      request.load_state().state().step(), *ModelToSplit(request));
  if (request.has_open_model()) {
    google::protobuf::io::StringOutputStream text(&facts);
    google::protobuf::io::CodedOutputStream coded(&text);
    coded.SetSerializationDeterministic(true);
    std::ignore = request.open_model().spec().SerializeToCodedStream(&coded);
  }
  uint64_t digest = 0;
  for (const char byte : facts) digest = Scramble(digest + static_cast<uint8_t>(byte) + 1);
  return digest;
}

absl::Status Route(const CallPtr& call) {
  const Host& host = call->host();
  GP_RETURN_IF_ERROR(CheckShard(host.shard, call->shard()));
  if (call->is_split()) return host.follower ? Follow(call) : Lead(call);
  const v1::AnyRequest& request = call->request();
  if (host.shard.count == 1 || request.has_describe_server()) return Dispatch(call);
  if (host.leader) return ModelToSplit(request) != nullptr ? RefuseUnsplit(call) : Dispatch(call);
  if (request.has_describe_model()) return Follow(call);
  return host.links->OnlyForShard0();
}

}  // namespace gradpool::server
