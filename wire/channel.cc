#include "wire/channel.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/server_builder.h>
#include <pthread.h>

#include <atomic>
#include <mutex>
#include <string>

#include "base/status.h"
#include "base/text.h"
#include "wire/limits.h"

namespace gradpool::wire {
namespace {

// Pings find a peer that vanished while a call was parked. The server must put up with them more
// often than a client sends them, or it would hang up.
constexpr int kPingEveryMs = 10'000;
constexpr int kPingTimeoutMs = 20'000;
constexpr int kPingsToleratedEveryMs = 1'000;

constexpr std::pair<const char*, int> kAtBothEnds[] = {
    {GRPC_ARG_KEEPALIVE_TIME_MS, kPingEveryMs},
    {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMs},
    {GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1},
    {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
    {GRPC_ARG_ENABLE_CHANNELZ, 0},
};

std::atomic<bool> forked = false;

}  // namespace

std::shared_ptr<grpc::Channel> Dial(const Address& address) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : kAtBothEnds) arguments.SetInt(name, value);
  arguments.SetMaxReceiveMessageSize(static_cast<int>(kMaxUnaryResponseBytes));
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // The client retries by itself, and gRPC's own retries would keep copies of the messages.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  // The scheme keeps a host named "unix" from being read as one.
  return grpc::CreateCustomChannel("dns:///" + address.ToString(),
                                   grpc::InsecureChannelCredentials(), arguments);
}

void ConfigureServer(grpc::ServerBuilder& builder) {
  for (const auto& [name, value] : kAtBothEnds) builder.AddChannelArgument(name, value);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kPingsToleratedEveryMs);
  // Or a second server could bind the same port, and split the workers between the two.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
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
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    // Never undone: shutting gRPC down when its last object goes is slow, and races with exit.
    grpc_init();
  });
  if (!forked) return absl::OkStatus();
  return FailedPrecondition(
      "gradpool cannot be used in a process that was forked after its parent had used it; start "
      "the process with \"spawn\", or fork before connecting");
}

}  // namespace gradpool::wire
