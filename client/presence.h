#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/threads/mutex.h"

namespace gradpool::v1 {
class PresenceResponse;
}

namespace gradpool::wire {
class Channel;
class ClientStreams;
}  // namespace gradpool::wire

namespace gradpool::client {

// Keeps a worker's leases alive from a thread and a connection of its own, so that neither a long
// computation nor a large transfer holds up a heartbeat. Destruction ends the leases. Thread-safe.
class Presence {
 public:
  using OnBeat = std::function<void(const v1::PresenceResponse&)>;

  // Nothing else uses `channel`. `on_beat` runs on its thread after each heartbeat.
  Presence(std::shared_ptr<wire::Channel> channel, std::string worker, OnBeat on_beat);
  ~Presence();

  // Waits a moment for the server to hear of it, so that a crash after the first push is noticed
  // at once. If the server does not, the lease still runs out in time. Heartbeats go on until
  // the model is gone and so is every result of this.
  std::shared_ptr<const void> Add(const std::string& model);

  // Sends the next heartbeat now.
  void Hurry();

 private:
  void Run();
  absl::StatusOr<v1::PresenceResponse> Beat(wire::ClientStreams& streams,
                                            const std::vector<std::string>& models);
  bool IsStopping();

  const std::shared_ptr<wire::Channel> channel_;
  const std::string worker_;
  const OnBeat on_beat_;
  Mutex mu_;
  CondVar changed_;
  std::map<std::string, std::weak_ptr<const void>> models_ ABSL_GUARDED_BY(mu_);
  std::vector<std::string> added_ ABSL_GUARDED_BY(mu_);         // Since the last heartbeat.
  absl::Time due_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();  // Of the next one for all models.
  uint64_t wanted_ ABSL_GUARDED_BY(mu_) = 0;                    // Rises with each Add.
  uint64_t heard_ ABSL_GUARDED_BY(mu_) = 0;  // The last of those that the server has answered.
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::thread thread_;
};

}  // namespace gradpool::client
