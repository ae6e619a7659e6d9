// The Presence stream: heartbeats, and the end of a worker's leases when it closes.
#include <algorithm>
#include <atomic>
#include <map>
#include <string>

#include "gradpool/v1/service.pb.h"
#include "server/failover/member.h"
#include "server/streams/stream.h"
#include "spec/validation.h"
#include "wire/frames/frame.h"

namespace gradpool::server {
namespace {

constexpr int kHeartbeatsPerLease = 4;
// So that a worker soon learns of a lease that has been shortened.
constexpr absl::Duration kLongestInterval = absl::Seconds(1);
// And of a new standby, before that is ready.
constexpr absl::Duration kLongestIntervalWithEtcd = absl::Milliseconds(400);

class PresenceStream final : public Stream {
 public:
  using Stream::Stream;

 private:
  Access needed_access() const override { return Access::kRead; }

  void Begin() override {
    if (daemon().follower) return Finish(daemon().peers->OnlyForShard0(daemon().shard.index));
    static std::atomic<uint64_t> connections = 0;
    connection_ = ++connections;
    ReadNext();
  }

  void ReadNext() {
    Read([this](const grpc::ByteBuffer* message) {
      if (message == nullptr) return Finish(absl::OkStatus());
      if (const absl::Status status = OnHeartbeat(*message); !status.ok()) Finish(status);
    });
  }

  absl::Status OnHeartbeat(const grpc::ByteBuffer& message) {
    v1::PresenceRequest request;
    GP_RETURN_IF_ERROR(wire::ParseMessage(message, request));
    GP_RETURN_IF_ERROR(ValidateName(request.worker(), "a worker's name"));
    if (worker_.empty()) worker_ = request.worker();
    if (worker_ != request.worker())
      return InvalidArgument("one Presence stream serves one worker");

    // A reader has no lease, and must not renew or end those of the worker that it names.
    if (access() != Access::kFull) request.clear_models();
    absl::Duration interval = kLongestInterval;
    v1::PresenceResponse response;
    if (const failover::Member* member = daemon().member) {
      if (!member->is_primary()) return failover::NotThePrimary();
      const auto standing = member->standing();
      // One that can confirm nothing may have been deposed, and its clients are to ask the others.
      if (standing->delay.empty())
        response.mutable_seats()->Assign(standing->shards.begin(), standing->shards.end());
      interval = kLongestIntervalWithEtcd;
    }
    for (const std::string& name : request.models()) {
      const auto model = daemon().registry.FindModel(name);
      if (absl::IsUnavailable(model.status())) continue;
      if (!model.ok()) {
        models_.erase(name);
        response.add_unknown(name);
        continue;
      }
      models_[name] = *model;
      (*model)->Tell(input::Heartbeat{worker_, connection_});
      interval = std::min(interval, (*model)->Inspect(&Job::settings).lease / kHeartbeatsPerLease);
    }
    response.set_interval_seconds(absl::ToDoubleSeconds(interval));
    Write(wire::MakeFrame(response), [this] { ReadNext(); });
    return absl::OkStatus();
  }

  void OnClosed() override {
    for (const auto& [name, weak] : models_) {
      if (const auto model = weak.lock()) model->Tell(input::Disconnect{worker_, connection_});
    }
  }

  uint64_t connection_ = 0;
  std::string worker_;
  std::map<std::string, std::weak_ptr<HostedModel>> models_;
};

}  // namespace

std::shared_ptr<Stream> NewPresenceStream(Daemon& daemon, OpenStreams& streams) {
  return std::make_shared<PresenceStream>(daemon, streams);
}

}  // namespace gradpool::server
