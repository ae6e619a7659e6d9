#include "server/calls/routing.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <tuple>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/retry.h"
#include "base/scramble.h"
#include "server/calls/handlers.h"
#include "server/cluster/follower.h"
#include "server/cluster/leader.h"
#include "server/failover/member.h"

namespace gradpool::server {
namespace {

// Only shard 0 frees parts, so none is taken once it has been silent for this long.
constexpr absl::Duration kSilenceThatStopsStaging = absl::Seconds(5);

absl::Status CheckShard(const Call& call) {
  const Shard mine = call.daemon().shard;
  const Shard wanted = call.shard();
  if (wanted == mine || wanted == Shard()) {
    const bool is_mine =
        mine.index == 0 || call.is_split() || call.method().Is(Method::kOnAnyShard);
    return is_mine ? absl::OkStatus() : call.daemon().peers->OnlyForShard0(mine.index);
  }
  const std::string fact =
      absl::StrFormat("this is shard %d of %d, but the call is for shard %d of %d", mine.index,
                      mine.count, wanted.index, wanted.count);
  if (wanted.count == mine.count) return absl::OutOfRangeError(fact);
  return FailedPrecondition(
      "%s. Give every shard the same --shards or --shard-count, and if that has changed, connect "
      "again",
      fact);
}

absl::Status FindModel(Call& call) {
  const Registry& registry = call.daemon().registry;
  if (call.method().Is(Method::kDefines)) return registry.status();
  GP_ASSIGN_OR_RETURN(call.model(), registry.FindModel(*call.method().model));
  // Only shard 0 knows the origin.
  if (call.origin() == 0 || call.daemon().shard.index != 0 ||
      call.origin() == call.model()->Inspect(&Job::origin))
    return absl::OkStatus();
  return Failure(absl::StatusCode::kNotFound,
                 "it has been created anew since this worker opened it, and is at step %d; open it "
                 "again to train the new one",
                 call.model()->Inspect(&Job::published));
}

OrStaged StageOwnPart(const CallPtr& call) {
  return call->method().stage(call, call->model() ? &call->model()->engine().checks() : nullptr);
}

// Of what the parts of a split call must agree on, or the shards would go different ways.
uint64_t DigestOf(const Call& call) {
  const v1::AnyRequest& request = call.request();
  const v1::PushRequest& push = request.has_step() ? request.step().push() : request.push();
  std::string facts =
      absl::StrFormat("%d %a %d %s", request.method_case(), push.has_weight() ? push.weight() : 1,
                      request.load_state().state().step(), *call.method().model);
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

// For a call that came whole to shard 0 of a cluster. A client sends whole what does not fit the
// model, and so cannot be split, and this says how it does not.
absl::Status RefuseUnsplit(const CallPtr& call) {
  if (call->model()) {
    const ModelChecks whole(call->model()->engine().spec());
    GP_ASSIGN_OR_RETURN(const Staged staged, call->method().stage(call, &whole));
    GP_RETURN_IF_ERROR(staged.part.found.refusal);
    if (call->is_preview()) return Proceed(*call);
  }
  return FailedPrecondition(
      "this server is shard 0 of %d, and a model's tensors must be split over them. Use gradpool's "
      "own client, and connect again if the cluster or the model has changed",
      call->daemon().shard.count);
}

// Makes a split call known to the leader, which may end it at any time from now on.
absl::Status BeginGathering(const CallPtr& call) {
  cluster::Leader& leader = *call->daemon().leader;
  const auto on_gathered = [call](const absl::StatusOr<Findings>& found) {
    if (!found.ok()) return call->Answer(found.status());
    call->Run([call, found = *found] { return std::exchange(call->split().decide, {})(found); });
  };
  const uint64_t model = call->model() ? call->model()->identity() : 0;
  GP_RETURN_IF_ERROR(leader.Begin(call->id(), model, DigestOf(*call), on_gathered));
  call->split().on_end = [&leader, id = call->id()] { leader.End(id); };
  return absl::OkStatus();
}

std::string ExplainGathering(const Daemon& daemon, const CallId& call) {
  const auto name = [&](std::string* out, int shard) { *out += daemon.peers->NameOf(shard); };
  return absl::StrFormat("there is no receipt from %s, so %s",
                         absl::StrJoin(daemon.leader->Missing(call), " or ", name),
                         call.attempt == 0
                             ? "the call has had no effect"
                             : "only an earlier attempt of the call can have counted");
}

// Shard 0 decides once every other shard has given a receipt for its part.
absl::Status Lead(const CallPtr& call) {
  Daemon& daemon = call->daemon();
  // The receipts are for the model that a split call first found.
  if (!call->split().on_end) {
    GP_RETURN_IF_ERROR(FindModel(*call));
    if (call->is_split()) GP_RETURN_IF_ERROR(BeginGathering(call));
  }
  if (daemon.shard.count > 1 && !call->is_split()) return RefuseUnsplit(call);

  GP_ASSIGN_OR_RETURN(Staged staged, StageOwnPart(call));
  if (call->is_preview() && !staged.decides_previews) return Proceed(*call);
  auto part = std::make_shared<Part>(std::move(staged.part));
  if (call->is_preview() || daemon.shard.count == 1) return staged.decide(std::move(part));

  call->split().decide = [part, decide = std::move(staged.decide)](const Findings& others) {
    part->found.Add(others);
    return decide(part);
  };
  call->AwaitParts(
      {[] { return true; }, [&daemon, id = call->id()] { return ExplainGathering(daemon, id); }});
  daemon.leader->Gather(call->id());
  return absl::OkStatus();
}

// Another shard keeps its part for shard 0's orders. Whatever is wrong with it is for shard 0 to
// report, which may have a reason that comes first.
absl::Status Follow(const CallPtr& call) {
  cluster::Follower& follower = *call->daemon().follower;
  const auto on_end = [&](bool was_staged) {
    call->split().on_end = [&follower, id = call->id(), was_staged] {
      follower.Withdraw(id, was_staged);
    };
  };
  on_end(/*was_staged=*/false);
  absl::Status found = FindModel(*call);
  if (absl::IsUnavailable(found)) return found;
  if (!call->daemon().peers->Trouble(kSilenceThatStopsStaging).empty())
    return Retryable(absl::UnavailableError("it is cut off"));
  if (call->is_preview()) {
    follower.Begin(call->id());
    return Proceed(*call);
  }

  OrStaged staged = found.ok() ? StageOwnPart(call) : found;
  if (!staged.ok()) staged = Staged{.part = {.found = {staged.status()}}};
  GP_RETURN_IF_ERROR(follower.Stage(
      call->id(), {.part = std::move(staged->part),
                   .name = *call->method().model,
                   .model = found.ok() ? call->model() : nullptr,
                   .create = std::move(staged->create),
                   .digest = DigestOf(*call),
                   .closed = [call](const absl::Status& status) { call->Answer(status); }}));
  on_end(/*was_staged=*/true);
  return absl::OkStatus();
}

}  // namespace

absl::Status Route(const CallPtr& call) {
  const Method& method = call->method();
  GP_RETURN_IF_ERROR(CheckShard(*call));
  const failover::Member* member = call->daemon().member;
  if (member != nullptr && !member->is_primary() && !call->request().has_describe_server())
    return failover::NotThePrimary(member->standing()->warnings);
  if (method.model != nullptr) call->SetSubject("model", *method.model);
  if (method.stage) return call->daemon().leader ? Lead(call) : Follow(call);
  if (method.model != nullptr) GP_RETURN_IF_ERROR(FindModel(*call));
  return method.handle(call);
}

}  // namespace gradpool::server
