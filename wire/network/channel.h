// How connections are set up, at both ends, so that the two agree.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "wire/network/address.h"

namespace grpc {
class Channel;
class ClientContext;
class ServerBuilder;
class Status;
}  // namespace grpc

namespace gradpool::wire {

inline constexpr char kService[] = "gradpool.v1.ParameterService";
inline constexpr char kExchangeMethod[] = "/gradpool.v1.ParameterService/Exchange";
inline constexpr char kPresenceMethod[] = "/gradpool.v1.ParameterService/Presence";

class Credentials;

// The way to one server, over a TCP connection of its own. It ignores HTTP proxies. Thread-safe.
class Channel {
 public:
  virtual ~Channel() = default;

  // Gives a new stream the token, and returns what to start it on. Both follow their files.
  virtual std::shared_ptr<grpc::Channel> Prepare(grpc::ClientContext& stream) = 0;

  // Returns why a stream broke: Unauthenticated if TLS is known to be the cause, and otherwise
  // `failure`. It finds out in the background, so the answer comes with a later attempt.
  //
  // OutOfRange is a server's word for being another shard than the one wanted, as when shards have
  // come back at each other's addresses. Later streams then look the name up anew.
  virtual absl::Status Explain(absl::Status failure) = 0;

  // Finds out, in the background, whether the server is now at another address.
  virtual void LookAgain() = 0;
  // How often it has been found to be. New streams go to the new address.
  virtual uint64_t moves() const = 0;
};

std::shared_ptr<Channel> Dial(const Address& address, std::shared_ptr<Credentials> credentials);

void ConfigureServer(grpc::ServerBuilder& builder);
// What gRPC would set on a connection that it had accepted itself.
void ConfigureAccepted(int socket);

// Keeps each connection's read buffers from growing to the size of its largest push, if this gRPC
// allows that. It sets a variable, so call it from a program of our own, before any thread starts.
void BoundReadBuffers();

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

// gRPC does not survive a fork. Call this before any use of it: it fails in a child of a process
// that has called it. Such a child must not even destroy what it inherited. It keeps none of
// its parent's connections to servers open.
absl::Status CheckNotForked();

}  // namespace gradpool::wire
