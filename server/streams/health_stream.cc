// gRPC's health protocol. The library's own service would start a second set of polling threads,
// which then take most of the server's network events and hand them over, at a cost to every call.
#include <google/protobuf/wrappers.pb.h>

#include <atomic>

#include "base/text/text.h"
#include "server/streams/stream.h"
#include "wire/frames/frame.h"
#include "wire/network/channel.h"

namespace gradpool::server {
namespace {

// These are the same on the wire as HealthCheckRequest and HealthCheckResponse. Compiling
// health.proto in would abort any program that has its own copy.
using HealthRequest = google::protobuf::StringValue;
using HealthResponse = google::protobuf::Int32Value;
enum ServingStatus { kServing = 1, kNotServing = 2, kServiceUnknown = 3 };

// Of the whole process, by clients with no credentials.
constexpr int kMostAnonymousWatches = 16;
std::atomic<int> anonymous_watches = 0;

class HealthStream final : public Stream {
 public:
  HealthStream(Daemon& daemon, OpenStreams& streams, bool watches)
      : Stream(daemon, streams), watches_(watches) {}

  ~HealthStream() override { anonymous_watches -= is_anonymous_watch_ ? 1 : 0; }

 private:
  Access needed_access() const override { return Access::kNone; }

  void Begin() override {
    if (access() == Access::kNone) return AnswerUnread();
    Read([this](const grpc::ByteBuffer* message) {
      if (message == nullptr) return Finish(InvalidArgument("no request came"));
      HealthRequest service;
      if (auto status = wire::ParseMessage(*message, service); !status.ok()) return Finish(status);
      const bool known = service.value().empty() || service.value() == wire::kService;
      if (!known && !watches_) {
        return Finish(absl::NotFoundError("there is no service " + Quote(service.value())));
      }
      Report(known ? kServing : kServiceUnknown);
      if (!watches_) Finish(absl::OkStatus());
    });
  }

  // gRPC would gather a message of any allowed size before its length could be seen. So whatever a
  // stranger asks, the answer is for the server as a whole.
  void AnswerUnread() {
    is_anonymous_watch_ = watches_;
    if (watches_ && ++anonymous_watches > kMostAnonymousWatches) {
      return Finish(Failure(absl::StatusCode::kResourceExhausted,
                            "%d clients with no credentials are watching, which is the limit",
                            kMostAnonymousWatches));
    }
    Report(kServing);
    if (!watches_) Finish(absl::OkStatus());
  }

  void OnShutdown() override {
    shutting_down_ = true;
    if (is_writing()) return;
    Report(kNotServing);
    Finish(watches_ ? ShuttingDown() : absl::OkStatus());
  }

  void OnClosed() override {}

  void Report(ServingStatus status) {
    HealthResponse response;
    response.set_value(status);
    Write(wire::MakeFrame(response), [this] {
      if (shutting_down_) OnShutdown();
    });
  }

  const bool watches_;
  bool is_anonymous_watch_ = false;
  bool shutting_down_ = false;
};

}  // namespace

std::shared_ptr<Stream> NewHealthStream(Daemon& daemon, OpenStreams& streams, bool watches) {
  return std::make_shared<HealthStream>(daemon, streams, watches);
}

}  // namespace gradpool::server
