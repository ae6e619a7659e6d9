// A unary method: one request, with its tensors inside it, and one response.
#include <google/protobuf/descriptor.h>

#include <utility>

#include "server/calls/call.h"
#include "server/streams/stream.h"
#include "wire/frames/frame.h"

namespace gradpool::server {
namespace {

// A wait ends this much before the gRPC deadline, so that the client hears what was missing.
constexpr absl::Duration kTimeToAnswer = absl::Milliseconds(100);

class UnaryStream final : public Stream, public Caller {
 public:
  UnaryStream(Daemon& daemon, OpenStreams& streams, const google::protobuf::FieldDescriptor& method)
      : Stream(daemon, streams), method_(method) {}

  void Post(std::function<void()> task, size_t bytes) override { Run(std::move(task), bytes); }
  void ReceivePayload() override { call_->Received({}); }
  void SendNotice(const std::string& /*text*/) override {}

  void Send(absl::StatusOr<std::shared_ptr<Reply>> reply) override {
    call_ = nullptr;
    if (!reply.ok()) return Finish(reply.status());
    const v1::AnyResponse& any = (*reply)->message;
    const grpc::ByteBuffer response = wire::MakeFrame(v1::AnyResponse::GetReflection()->GetMessage(
        any, v1::AnyResponse::descriptor()->FindFieldByNumber(method_.number())));
    Write(response,
          [charge = std::make_shared<Charge>(daemon().runtime.budget.Hold(response.Length()))] {});
    Finish(absl::OkStatus());
  }

 private:
  Access needed_access() const override { return Access::kRead; }

  void Begin() override {
    Read([this](const grpc::ByteBuffer* message) {
      const absl::Status status =
          message != nullptr ? Start(*message) : InvalidArgument("no request came");
      if (!status.ok()) Finish(status);
    });
  }

  absl::Status Start(const grpc::ByteBuffer& message) {
    const absl::Duration left = TimeLeft();
    Call::Arrival arrival = {.access = access(),
                             .inline_size = message.Length(),
                             .reply_mode = wire::PayloadWriter::Mode::kInline,
                             .transport_timeout = left - std::min(kTimeToAnswer, left / 4)};
    GP_RETURN_IF_ERROR(wire::ParseMessage(
        message, *v1::AnyRequest::GetReflection()->MutableMessage(&arrival.request, &method_)));
    const CallPtr call = call_ = std::make_shared<Call>(
        daemon(), std::shared_ptr<Caller>(shared_from_this(), this), std::move(arrival));
    call->Start(/*payload_has_come=*/true);
    return absl::OkStatus();
  }

  void OnClosed() override {
    if (call_) std::exchange(call_, nullptr)->Abandon();
  }

  void OnShutdown() override {
    if (!call_) Finish(ShuttingDown());
  }

  const google::protobuf::FieldDescriptor& method_;
  CallPtr call_;
};

}  // namespace

std::shared_ptr<Stream> NewUnaryStream(Daemon& daemon, OpenStreams& streams,
                                       const google::protobuf::FieldDescriptor& method) {
  return std::make_shared<UnaryStream>(daemon, streams, method);
}

}  // namespace gradpool::server
