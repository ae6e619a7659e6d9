#include "server/listener.h"

#include <google/protobuf/descriptor.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "gradpool/v1/service.pb.h"
#include "server/session.h"
#include "wire/channel.h"

namespace gradpool::server {
namespace {

// How long streams get to send their last answers.
constexpr auto kShutdownGrace = std::chrono::seconds(1);

const google::protobuf::ServiceDescriptor& Descriptor() {
  return *v1::AnyRequest::descriptor()->file()->FindServiceByName("ParameterService");
}

// What protoc's plugin would generate, had it a way to make every method a raw stream. A unary call
// is the same on the wire as a stream of one message each way.
class RawService final : public grpc::Service {
 public:
  RawService() {
    paths_.reserve(Descriptor().method_count());
    for (int i = 0; i < Descriptor().method_count(); ++i) {
      paths_.push_back("/" + std::string(Descriptor().full_name()) + "/" +
                       std::string(Descriptor().method(i)->name()));
      AddMethod(new grpc::internal::RpcServiceMethod(
          paths_.back().c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
      MarkMethodRaw(i);
    }
  }

  const std::string& path(int method) const { return paths_[method]; }
  using grpc::Service::RequestAsyncBidiStreaming;

 private:
  std::vector<std::string> paths_;
};

// gRPC only logs why it could not listen, and is content if one of a name's addresses works.
absl::Status CheckCanBind(const wire::Address& address) {
  const addrinfo hints = {.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port);
  if (const int error = getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found)) {
    return InvalidArgument("cannot listen on %s: %s", address.ToString(), gai_strerror(error));
  }
  int error = 0;
  bool bound = false;
  for (const addrinfo* one = found; one != nullptr && error != EADDRINUSE; one = one->ai_next) {
    const int probe = socket(one->ai_family, one->ai_socktype | SOCK_CLOEXEC, 0);
    const int on = 1;
    setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    bind(probe, one->ai_addr, one->ai_addrlen) == 0 ? bound = true : error = errno;
    close(probe);
  }
  freeaddrinfo(found);
  if (bound && error != EADDRINUSE) return absl::OkStatus();
  return FailedPrecondition("cannot listen on %s: %s", address.ToString(), std::strerror(error));
}

// It serves from a completion queue of its own. gRPC 1.51's callback API would be shorter, but
// after an idle second its pollers sleep, and calls then take up to 100 ms.
class GrpcListener final : public Listener {
 public:
  explicit GrpcListener(Host& host) : host_(host) {}

  absl::Status Start(const wire::Address& address, int threads) {
    static std::once_flag process_wide;
    std::call_once(process_wide, [] {
      grpc::EnableDefaultHealthCheckService(true);
      grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    });
    GP_RETURN_IF_ERROR(CheckCanBind(address));
    grpc::ServerBuilder builder;
    wire::ConfigureServer(builder);
    builder.AddListeningPort(address.ToString(), grpc::InsecureServerCredentials(), &port_);
    builder.RegisterService(&service_);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return FailedPrecondition("cannot listen on %s", address.ToString());

    server_->GetHealthCheckService()->SetServingStatus(std::string(Descriptor().full_name()), true);
    for (int method = 0; method < Descriptor().method_count(); ++method) Listen(method);
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Serve(); });
    return absl::OkStatus();
  }

  int port() const override { return port_; }

  void Stop() override {
    server_->GetHealthCheckService()->Shutdown();
    host_.registry.Close(ShuttingDown());
    sessions_.ShutDown();
    server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
    // Nothing may be started on the queue once it is shut down.
    sessions_.WaitUntilNone();
    queue_->Shutdown();
    for (std::thread& thread : threads_) thread.join();
  }

 private:
  std::shared_ptr<Session> NewSession(int method) {
    if (service_.path(method) == wire::kExchangeMethod) return NewExchangeSession(host_, sessions_);
    if (service_.path(method) == wire::kPresenceMethod) return NewPresenceSession(host_, sessions_);
    const google::protobuf::Descriptor& any = *v1::AnyRequest::descriptor();
    int field = 0;
    while (any.field(field)->message_type() != Descriptor().method(method)->input_type()) {
      GP_CHECK(++field < any.field_count());
    }
    return NewUnarySession(host_, sessions_, *any.field(field));
  }

  void Listen(int method) {
    NewSession(method)->Listen(
        [&](grpc::ServerContext* context, Session::Stream* stream, Completion* tag) {
          service_.RequestAsyncBidiStreaming(method, context, stream, queue_.get(), queue_.get(),
                                             tag);
        },
        [this, method] { Listen(method); });
  }

  void Serve() {
    void* tag = nullptr;
    for (bool ok = false; queue_->Next(&tag, &ok);) {
      (*std::unique_ptr<Completion>(static_cast<Completion*>(tag)))(ok);
    }
  }

  Host& host_;
  Sessions sessions_;
  RawService service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  int port_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(const wire::Address& address, int threads,
                                                          Host& host) {
  auto listener = std::make_unique<GrpcListener>(host);
  GP_RETURN_IF_ERROR(listener->Start(address, threads));
  return listener;
}

}  // namespace gradpool::server
