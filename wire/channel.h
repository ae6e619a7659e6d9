// How connections are set up, at both ends, so that the two agree.
#pragma once

#include <memory>

#include "absl/status/status.h"
#include "wire/address.h"

namespace grpc {
class Channel;
class ServerBuilder;
class Status;
}  // namespace grpc

namespace gradpool::wire {

inline constexpr char kService[] = "gradpool.v1.ParameterService";
inline constexpr char kExchangeMethod[] = "/gradpool.v1.ParameterService/Exchange";
inline constexpr char kPresenceMethod[] = "/gradpool.v1.ParameterService/Presence";

// A channel with a TCP connection of its own, which ignores HTTP proxies.
std::shared_ptr<grpc::Channel> Dial(const Address& address);

void ConfigureServer(grpc::ServerBuilder& builder);

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

// gRPC does not survive a fork. Call this before any use of it: it fails in a child of a process
// that has called it. Such a child must not even destroy what it inherited.
absl::Status CheckNotForked();

}  // namespace gradpool::wire
