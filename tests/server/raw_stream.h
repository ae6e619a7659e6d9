// A client with none of gradpool's: protobuf's own parser over a plain gRPC stream.
#pragma once

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <chrono>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "gradpool/v1/service.pb.h"
#include "wire/network/channel.h"

namespace gradpool::test {

struct RawIdentity {
  std::string authorization;  // Not sent if it is empty.
  std::shared_ptr<grpc::ChannelCredentials> security = grpc::InsecureChannelCredentials();
};

class RawStream {
 public:
  RawStream(const std::string& address, const std::string& path,
            std::chrono::milliseconds deadline = std::chrono::seconds(60))
      : RawStream(address, path, {}, deadline) {}

  RawStream(const std::string& address, const std::string& path, const RawIdentity& who,
            std::chrono::milliseconds deadline = std::chrono::seconds(60)) {
    if (!who.authorization.empty()) context_.AddMetadata("authorization", who.authorization);
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    context_.set_deadline(std::chrono::system_clock::now() + deadline);
    stream_ = grpc::GenericStub(grpc::CreateCustomChannel(address, who.security, arguments))
                  .PrepareCall(&context_, path, &queue_);
    stream_->StartCall(this);
    Await();
  }

  void SendBytes(const std::string& bytes) {
    const grpc::Slice slice(bytes);
    stream_->Write(grpc::ByteBuffer(&slice, 1), this);
    Await();
  }
  void Send(const google::protobuf::Message& message) { SendBytes(message.SerializeAsString()); }

  void StopSending() {
    stream_->WritesDone(this);
    Await();
  }

  // No value once the stream has ended.
  std::optional<std::string> ReceiveBytes() {
    grpc::ByteBuffer buffer;
    stream_->Read(&buffer, this);
    grpc::Slice slice;
    if (!Await() || !buffer.DumpToSingleSlice(&slice).ok()) return std::nullopt;
    return std::string(slice.begin(), slice.end());
  }

  template <typename Message>
  absl::StatusOr<Message> Receive() {
    const std::optional<std::string> bytes = ReceiveBytes();
    if (!bytes) {
      const absl::Status status = Finish();
      return status.ok() ? absl::OutOfRangeError("the stream has ended") : status;
    }
    Message message;
    if (!message.ParseFromString(*bytes)) return absl::DataLossError("protobuf cannot parse it");
    return message;
  }

  absl::Status Finish() {
    grpc::Status status;
    stream_->Finish(&status, this);
    Await();
    return wire::FromGrpc(status);
  }

 private:
  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    return queue_.Next(&tag, &ok) && ok;
  }

  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
};

inline std::string PathOf(const std::string& method) {
  return "/gradpool.v1.ParameterService/" + method;
}

}  // namespace gradpool::test
