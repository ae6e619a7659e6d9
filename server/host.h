#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "base/runtime.h"
#include "gradpool/server.h"
#include "server/registry.h"
#include "server/saving/pending_stop.h"
#include "spec/placement.h"

namespace gradpool::cluster {
class Follower;
class Leader;
}  // namespace gradpool::cluster

namespace gradpool::server {

class Checkpointer;
class Links;
class Segments;

// What every call to one server shares. It outlives them all, and is set up before the first.
struct Host {
  const ServerOptions options;
  const Runtime runtime;
  // Because a client asked for it, so that waiting calls are not to expect the server back. The
  // callback hears how the last checkpoint went, while calls can still be answered.
  const std::function<void(std::function<void(const absl::Status&)>)> request_stop;
  const Shard shard = {options.shard, std::max<int>(1, options.shards.size())};

  // A follower's is empty.
  Registry registry{runtime.clock, options.max_objects, options.max_workers};
  Checkpointer* checkpointer = nullptr;  // Null on a follower.
  Segments* segments = nullptr;          // Null if it shares no memory.

  // In a cluster: the links, and one of the other two.
  Links* links = nullptr;
  std::shared_ptr<cluster::Leader> leader;
  std::shared_ptr<cluster::Follower> follower;

  PendingStop pending_stop;
  std::atomic<uint64_t> bytes_received = 0;
  std::atomic<uint64_t> bytes_sent = 0;
  // Calls in progress that may wait for others. Readers count apart, so as not to shut workers out:
  // they are those with the read-only token, and those who pull and hold no lease.
  std::atomic<int64_t> waiters = 0;
  std::atomic<int64_t> waiting_readers = 0;
  // Whether a call since the last checkpoint may have changed what is stored.
  std::atomic<bool> touched = false;
};

inline absl::Status ShuttingDown() { return absl::UnavailableError("the server is shutting down"); }

}  // namespace gradpool::server
