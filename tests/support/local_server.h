// A real server on loopback, for tests of everything above the wire.
#pragma once

#include <string>
#include <utility>

#include "absl/time/time.h"
#include "gradpool/client.h"
#include "gradpool/server.h"
#include "tests/support/matchers.h"

namespace gradpool::test {

// So that a call which should not wait fails its test, and does not hang it.
inline constexpr absl::Duration kPatience = absl::Seconds(60);

inline Client ConnectAs(const std::string& address, std::string worker = "") {
  return Must(Connect(address, {.worker = std::move(worker), .timeout = kPatience}));
}

class LocalServer {
 public:
  explicit LocalServer(const ServerOptions& options = {}) : server_(Must(Server::Start(options))) {}

  const std::string& address() const { return server_.address(); }
  Client Connect(std::string worker = "") const { return ConnectAs(address(), std::move(worker)); }
  void Close() { server_.Close(); }

 private:
  Server server_;
};

// One float32 scalar "w" = 0, under SGD with a learning rate of 1.
inline ModelSpec ScalarModel(const Settings& settings = {}) {
  return {
      .variables = {{"w", Tensor::Scalar(0.F)}}, .optimizer = Sgd{.lr = 1}, .settings = settings};
}

inline NamedGradients ScalarGradient(float value) { return {{"w", Tensor::Scalar(value)}}; }

inline double W(const Snapshot& snapshot) { return snapshot.variables.at("w").item(); }

}  // namespace gradpool::test
