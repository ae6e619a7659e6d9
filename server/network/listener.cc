#include "server/network/listener.h"

#include <google/protobuf/descriptor.h>
#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/impl/server_builder_option.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "gradpool/v1/service.pb.h"
#include "server/network/acceptor.h"
#include "server/network/courier.h"
#include "server/network/fixed_peers.h"
#include "server/streams/stream.h"
#include "wire/network/channel.h"
#include "wire/pipes/pipe.h"

namespace gradpool::server {
namespace {

// How long streams get to send their last answers.
constexpr auto kShutdownGrace = std::chrono::seconds(1);

struct Endpoint {
  std::string path;
  std::function<std::shared_ptr<Stream>(Daemon&, OpenStreams&)> new_stream;
};

std::vector<Endpoint> ParameterMethods() {
  std::vector<Endpoint> methods = {{wire::kExchangeMethod, NewExchangeStream},
                                   {wire::kPresenceMethod, NewPresenceStream}};
  const google::protobuf::Descriptor& any = *v1::AnyRequest::descriptor();
  for (int i = 0; i < any.field_count(); ++i) {
    const google::protobuf::FieldDescriptor* field = any.field(i);
    const std::string request(field->message_type()->name());
    methods.push_back(
        {absl::StrCat("/", wire::kService, "/", absl::StripSuffix(request, "Request")),
         [field](Daemon& daemon, OpenStreams& streams) {
           return NewUnaryStream(daemon, streams, *field);
         }});
  }
  return methods;
}

std::vector<Endpoint> HealthMethods() {
  const auto health = [](bool watches) {
    return [=](Daemon& daemon, OpenStreams& streams) {
      return NewHealthStream(daemon, streams, watches);
    };
  };
  return {{"/grpc.health.v1.Health/Check", health(false)},
          {"/grpc.health.v1.Health/Watch", health(true)}};
}

std::vector<Endpoint> ReflectionMethods() {
  return {{"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", NewReflectionStream},
          {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", NewReflectionStream}};
}

// A program that embeds the server may have given gRPC plugins for all its servers. Their services
// would not pass the gate.
class NoPlugins final : public grpc::ServerBuilderOption {
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    plugins->clear();
  }
};

// What protoc's plugin would generate, had it a way to make every method a raw stream. A unary call
// is the same on the wire as a stream of one message each way.
class RawService final : public grpc::Service {
 public:
  explicit RawService(std::vector<Endpoint> methods) : raw_methods_(std::move(methods)) {
    for (int i = 0; i < std::ssize(raw_methods_); ++i) {
      AddMethod(new grpc::internal::RpcServiceMethod(
          raw_methods_[i].path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
      MarkMethodRaw(i);
    }
  }

  // Keeps one stream waiting for a client of each method.
  void Listen(Daemon& daemon, OpenStreams& streams, grpc::ServerCompletionQueue& queue) {
    for (int i = 0; i < std::ssize(raw_methods_); ++i) Listen(i, daemon, streams, queue);
  }

 private:
  void Listen(int method, Daemon& daemon, OpenStreams& streams,
              grpc::ServerCompletionQueue& queue) {
    const auto request = [&](grpc::ServerContext* context, Stream::Rpc* stream, Completion* tag) {
      RequestAsyncBidiStreaming(method, context, stream, &queue, &queue, tag);
    };
    raw_methods_[method].new_stream(daemon, streams)->Listen(request, [&, method] {
      Listen(method, daemon, streams, queue);
    });
  }

  const std::vector<Endpoint> raw_methods_;
};

// It serves from a completion queue of its own. gRPC 1.51's callback API would be shorter, but
// after an idle second its pollers sleep, and calls then take up to 100 ms.
class GrpcListener final : public Listener {
 public:
  GrpcListener(Daemon& daemon, Gate& gate) : daemon_(daemon), gate_(gate), streams_(gate) {}

  absl::Status Start(std::unique_ptr<Acceptor> acceptor, int threads) {
    acceptor_ = std::move(acceptor);
    port_ = acceptor_->port();
    grpc::ServerBuilder builder;
    wire::ConfigureServer(builder);
    using Source = grpc::ServerBuilder::experimental_type::ExternalConnectionType;
    intake_ =
        builder.experimental().AddExternalConnectionAcceptor(Source::FROM_FD, gate_.ForListening());
    builder.SetOption(std::make_unique<NoPlugins>());
    const auto services = {&parameters_, &shards_, &health_, &reflection_};
    for (RawService* service : services) builder.RegisterService(service);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return FailedPrecondition("cannot listen on port %d", port_);

    for (RawService* service : services) service->Listen(daemon_, streams_, *queue_);
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Serve(); });
    acceptor_->Start([this](int listener, int socket) {
      if (const std::optional<uint64_t> ticket = wire::TakeTicket(socket))
        return daemon_.tickets.Redeem(*ticket, Descriptor(socket));
      grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
      connection.listener_fd = listener;
      connection.fd = socket;
      intake_->HandleNewConnection(&connection);
    });
    return absl::OkStatus();
  }

  int port() const override { return port_; }

  void Stop() override {
    acceptor_.reset();
    streams_.ShutDown();
    server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
    // Nothing may be started on the queue once it is shut down.
    streams_.WaitUntilNone();
    queue_->Shutdown();
    for (std::thread& thread : threads_) thread.join();
  }

 private:
  void Serve() {
    void* tag = nullptr;
    for (bool ok = false; queue_->Next(&tag, &ok);) {
      (*std::unique_ptr<Completion>(static_cast<Completion*>(tag)))(ok);
    }
  }

  Daemon& daemon_;
  Gate& gate_;
  OpenStreams streams_;
  RawService parameters_{ParameterMethods()};
  RawService shards_{
      std::vector<Endpoint>{{kNotesMethod, NewNotesStream}, {kLettersMethod, NewLettersStream}}};
  RawService health_{HealthMethods()};
  RawService reflection_{ReflectionMethods()};
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> intake_;
  std::unique_ptr<Acceptor> acceptor_;
  int port_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(std::unique_ptr<Acceptor> acceptor,
                                                          int threads, Daemon& daemon, Gate& gate) {
  auto listener = std::make_unique<GrpcListener>(daemon, gate);
  GP_RETURN_IF_ERROR(listener->Start(std::move(acceptor), threads));
  return listener;
}

}  // namespace gradpool::server
