// A real server on loopback, for tests of everything above the wire.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/random.h"
#include "gradpool/client.h"
#include "gradpool/server.h"
#include "tests/support/matchers.h"
#include "tests/support/ports.h"

namespace gradpool::test {

// So that a call which should not wait fails its test, and does not hang it.
inline constexpr absl::Duration kPatience = absl::Seconds(60);

inline Client ConnectAs(const std::string& address, std::string worker = "") {
  return Must(Connect(address, {.worker = std::move(worker), .timeout = kPatience}));
}

// How many shards a test has unless it says. CTest runs the tests of models with 1 and with 3.
inline int DefaultShards() {
  const char* given = std::getenv("GRADPOOL_TEST_SHARDS");
  return given != nullptr ? std::stoi(given) : 1;
}

class LocalServer {
 public:
  // Each shard gets the same options.
  explicit LocalServer(ServerOptions options = {}, int shards = DefaultShards())
      : ports_(shards > 1 ? shards : 0) {
    if (const char* etcd = std::getenv("GRADPOOL_TEST_ETCD")) {
      StartPairs(options, etcd, shards);
      return;
    }
    options.shards = ports_.addresses();
    for (options.shard = 0; options.shard < shards; ++options.shard) {
      if (shards > 1) options.listen = options.shards[options.shard];
      servers_.push_back(Must(Server::Start(options)));
    }
    // Returns once the shards have found each other.
    if (shards > 1) Connect().JoinModel("none").IgnoreError();
  }
  ~LocalServer() { Close(); }

  const std::string& address(int shard = 0) const { return servers_[shard].address(); }
  Client Connect(std::string worker = "") const { return ConnectAs(address(), std::move(worker)); }
  void Close() {
    // The standbys first, or they would take over.
    for (Server& server : standbys_) server.Close();
    for (Server& server : servers_) server.Close();
  }

 private:
  // tests/python/test_standbys.py runs the tests of models again in this way.
  void StartPairs(ServerOptions options, const std::string& etcd, int shards) {
    options.etcd = {etcd};
    options.cluster = RandomWord();
    options.shard_count = shards;
    for (std::vector<Server>* group : {&servers_, &standbys_}) {
      for (options.shard = 0; options.shard < shards; ++options.shard)
        group->push_back(Must(Server::Start(options)));
    }
    const auto is_ready = [](const ShardInfo& shard) {
      return shard.standby && shard.standby->ready;
    };
    Client client = Connect();
    while (!std::ranges::all_of(Must(client.Info()).shards, is_ready))
      absl::SleepFor(absl::Milliseconds(10));
  }

  Ports ports_;
  std::vector<Server> servers_;
  std::vector<Server> standbys_;
};

// One float32 scalar "w" = 0, under SGD with a learning rate of 1.
inline ModelSpec ScalarModel(const Settings& settings = {}) {
  return {
      .variables = {{"w", Tensor::Scalar(0.F)}}, .optimizer = Sgd{.lr = 1}, .settings = settings};
}

inline NamedGradients ScalarGradient(float value) { return {{"w", Tensor::Scalar(value)}}; }

inline double W(const Snapshot& snapshot) { return snapshot.variables.at("w").item(); }

}  // namespace gradpool::test
