#include "wire/network/channel.h"

#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/server_builder.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <future>
#include <mutex>
#include <string>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "base/threads/clock.h"
#include "wire/frames/limits.h"
#include "wire/network/inherited_sockets.h"
#include "wire/network/name_watch.h"
#include "wire/network/probe.h"
#include "wire/security/credentials.h"

namespace gradpool::wire {
namespace {

// Pings find a peer that vanished while a call was parked. The server must put up with them more
// often than a client sends them, or it would hang up.
constexpr int kPingEveryMs = 10'000;
constexpr int kPingTimeoutMs = 20'000;
constexpr int kPingsToleratedEveryMs = 1'000;

constexpr std::pair<const char*, int> kAtBothEnds[] = {
    {GRPC_ARG_KEEPALIVE_TIME_MS, kPingEveryMs},
    {GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1},
    {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
    {GRPC_ARG_ENABLE_CHANNELZ, 0},
};

// What a probe has found holds for a little longer than it takes the next one to begin.
constexpr absl::Duration kProbeEvery = absl::Seconds(1);
constexpr absl::Duration kFindingLasts = absl::Milliseconds(1500);

// After failed lookups gRPC backs off for up to two minutes, which a new channel does not inherit.
constexpr absl::Duration kRedialAfter = absl::Seconds(2);

// A connection keeps one between its reads. Larger ones were no faster.
constexpr int kLargestReadBuffer = 256 << 10;

std::atomic<bool> forked = false;

std::shared_ptr<grpc::Channel> NewGrpcChannel(const Address& address, bool uses_tls,
                                              const Pems& pems) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : kAtBothEnds) arguments.SetInt(name, value);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kMarkingTimeoutMs);
  arguments.SetMaxReceiveMessageSize(static_cast<int>(kMaxUnaryResponseBytes));
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // The client retries by itself, and gRPC's own retries would keep copies of the messages.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  const auto security = uses_tls ? grpc::SslCredentials({pems.ca, pems.key, pems.cert})
                                 : grpc::InsecureChannelCredentials();
  // The scheme keeps a host named "unix" from being read as one.
  return grpc::CreateCustomChannel("dns:///" + address.ToString(), security, arguments);
}

class GrpcChannel final : public Channel {
 public:
  GrpcChannel(Address address, std::shared_ptr<Credentials> credentials)
      : address_(std::move(address)), credentials_(std::move(credentials)), name_(address_.host) {}
  ~GrpcChannel() override { closing_ = true; }

  std::shared_ptr<grpc::Channel> Prepare(grpc::ClientContext& stream) override {
    credentials_->Reload().IgnoreError();  // What was read before may well still work.
    const auto secrets = credentials_->secrets();
    if (!secrets->token.empty()) stream.AddMetadata(kTokenKey, kTokenScheme + secrets->token);
    MutexLock lock(mu_);
    const uint64_t moves = name_.moves();
    if (pems_ != secrets->pems) probed_ = absl::InfinitePast();
    if (std::exchange(must_dial_, false) || pems_ != secrets->pems || moves != moves_) {
      pems_ = secrets->pems;
      moves_ = moves;
      dialled_ = MonotonicNow();
      channel_ = NewGrpcChannel(address_, credentials_->uses_tls(), pems_);
    }
    return channel_;
  }

  absl::Status Explain(absl::Status failure) override {
    MutexLock lock(mu_);
    if (absl::IsOutOfRange(failure)) {
      must_dial_ = true;
      return absl::UnavailableError(failure.message());
    }
    const bool cannot_connect =
        channel_->GetState(/*try_to_connect=*/false) == GRPC_CHANNEL_TRANSIENT_FAILURE;
    if (!absl::IsUnavailable(failure) || !cannot_connect) return failure;
    must_dial_ |= MonotonicNow() - dialled_ > kRedialAfter;
    const absl::Duration age = MonotonicNow() - probed_;
    if (age >= kProbeEvery && !std::exchange(is_probing_, true)) {
      probe_ = std::async(std::launch::async, &GrpcChannel::Probe, this, pems_);
    }
    return age < kFindingLasts && !finding_.ok() ? finding_ : failure;
  }

  void LookAgain() override { name_.LookAgain(); }
  uint64_t moves() const override { return name_.moves(); }

 private:
  void Probe(const Pems& pems) {
    absl::Status finding = ProbeTls(address_, credentials_->uses_tls(), pems, closing_);
    MutexLock lock(mu_);
    is_probing_ = false;
    if (pems != pems_) return;
    finding_ = std::move(finding);
    probed_ = MonotonicNow();
  }

  const Address address_;
  const std::shared_ptr<Credentials> credentials_;
  const NameWatch name_;
  std::atomic<bool> closing_ = false;

  Mutex mu_;
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(mu_);
  bool must_dial_ ABSL_GUARDED_BY(mu_) = true;
  Pems pems_ ABSL_GUARDED_BY(mu_);  // With which it was made, and then when.
  absl::Time dialled_ ABSL_GUARDED_BY(mu_);
  uint64_t moves_ ABSL_GUARDED_BY(mu_) = 0;
  bool is_probing_ ABSL_GUARDED_BY(mu_) = false;
  absl::Status finding_ ABSL_GUARDED_BY(mu_);
  absl::Time probed_ ABSL_GUARDED_BY(mu_);
  std::future<void> probe_ ABSL_GUARDED_BY(mu_);  // Last, because its destruction waits for it.
};

}  // namespace

std::shared_ptr<Channel> Dial(const Address& address, std::shared_ptr<Credentials> credentials) {
  return std::make_shared<GrpcChannel>(address, std::move(credentials));
}

void ConfigureServer(grpc::ServerBuilder& builder) {
  for (const auto& [name, value] : kAtBothEnds) builder.AddChannelArgument(name, value);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMs);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kPingsToleratedEveryMs);
  builder.AddChannelArgument(GRPC_ARG_TCP_MAX_READ_CHUNK_SIZE, kLargestReadBuffer);
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
}

void ConfigureAccepted(int socket) {
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  setsockopt(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &kPingTimeoutMs, sizeof kPingTimeoutMs);
}

void BoundReadBuffers() {
  // With this experiment, on by default, gRPC ignores kLargestReadBuffer. Others have no such
  // switch.
  if (grpc::Version().starts_with("1.51."))
    setenv("GRPC_EXPERIMENTS", "-tcp_read_chunks", /*replace=*/0);
}

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()),
          Shorten(std::string(status.message()), kMaxStatusBytes)};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

absl::Status CheckNotForked() {
  static std::once_flag first_use;
  std::call_once(first_use, [] {
    pthread_atfork(nullptr, nullptr, [] {
      forked = true;
      ReleaseInheritedConnections();
    });
    // Never undone: shutting gRPC down when its last object goes is slow, and races with exit.
    grpc_init();
  });
  if (!forked) return absl::OkStatus();
  return FailedPrecondition(
      "gradpool cannot be used in a process that was forked after its parent had used it; start "
      "the process with \"spawn\", or fork before connecting");
}

}  // namespace gradpool::wire
