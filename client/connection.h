// What a Client and its handles share.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "client/lane.h"
#include "client/presence.h"
#include "gradpool/client.h"

namespace gradpool::client {

// Gives each call in progress a lane of its own. Thread-safe.
class Connection {
 public:
  // Does not connect yet. `options` has its worker and its on_warning set.
  static std::shared_ptr<Connection> Create(const wire::Address& address, ClientOptions options);

  absl::StatusOr<Answer> Call(Request request, const CallOptions& options);

  // Starts sending heartbeats for a model.
  void Attend(const std::string& model);
  void Close();

  const std::string& address() const { return address_text_; }
  const ClientOptions& options() const { return options_; }

 private:
  Connection(const wire::Address& address, ClientOptions options);

  absl::Status CheckOpen() const;
  std::shared_ptr<Presence> presence();

  const wire::Address address_;
  const std::string address_text_;
  const ClientOptions options_;
  std::atomic<bool> closed_ = false;

  Mutex mu_;
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(mu_);  // Null once closed.
  std::vector<std::unique_ptr<Lane>> idle_lanes_ ABSL_GUARDED_BY(mu_);
  std::multimap<std::string, std::unique_ptr<Lane>> lanes_in_doubt_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<Presence> presence_ ABSL_GUARDED_BY(mu_);  // From the first model on.
};

// An accumulator or a model, as one client knows it.
struct Handle {
  const std::shared_ptr<Connection> connection;
  const std::string name;
  const bool created;
  std::atomic<uint64_t> incarnation;
  const ModelSpec spec;
  // Which gradient it took last.
  Mutex mu;
  std::optional<int64_t> taken_step ABSL_GUARDED_BY(mu);
  uint64_t taken_under ABSL_GUARDED_BY(mu) = 0;
};

}  // namespace gradpool::client
