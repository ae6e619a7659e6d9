// The state that all calls to one daemon share.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "base/runtime.h"
#include "gradpool/server.h"
#include "server/calls/deposit.h"
#include "server/calls/shelf.h"
#include "server/pipes/tickets.h"
#include "server/registry.h"
#include "server/saving/pending_stop.h"
#include "spec/placement.h"

namespace gradpool {
class Poller;
}

namespace gradpool::cluster {
class Follower;
class Leader;
}  // namespace gradpool::cluster

namespace gradpool::failover {
class Member;
}

namespace gradpool::server {

class Checkpointer;
class FixedPeers;
class GrpcCourier;
class Filer;
class Peers;
class Segments;
class Timeline;

// It outlives them all, and is set up before the first. A lone server is shard 0 of a cluster of
// one.
struct Daemon {
  // For a model that is about to be created or restored.
  HostedModel::Ties TiesOf(const std::string& name, uint64_t identity) const;
  // For what has just been created, and is about to be put in the registry.
  Hosted Created(const std::string& name, const CallId& call, Hosted created) const;

  const ServerOptions options;
  const Runtime runtime;
  // Because a client asked for it, so that waiting calls are not to expect the server back. The
  // callback hears how the last checkpoint went, while calls can still be answered.
  const std::function<void(std::function<void(const absl::Status&)>)> request_stop;
  const Shard shard = {options.shard, std::max<int>(options.shard_count, options.shards.size())};

  Registry registry{runtime.clock, options.max_objects};
  const std::shared_ptr<Shelf<Deposit>> deposits = std::make_shared<Shelf<Deposit>>(runtime.clock);
  const std::shared_ptr<Shelf<Inheritance>> inheritances =
      std::make_shared<Shelf<Inheritance>>(runtime.clock);
  Tickets tickets;
  Poller* poller = nullptr;
  Peers* peers = nullptr;  // The same as one of the next two.
  FixedPeers* fixed_peers = nullptr;
  failover::Member* member = nullptr;  // With --etcd, as are the next two.
  GrpcCourier* courier = nullptr;
  Filer* filer = nullptr;
  Segments* segments = nullptr;        // Null if it shares no memory.
  const Timeline* timeline = nullptr;  // Null if it writes none.

  // Shard 0 has the first two, and each other shard the third.
  Checkpointer* checkpointer = nullptr;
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
  // With --etcd: the newest in its own folder, and the highest that etcd has known of in any.
  std::atomic<int64_t> newest_checkpoint = 0;
  std::atomic<int64_t> highest_checkpoint = 0;
  // With --etcd: drawn when a folder is first used, and shared with the folders of its standbys.
  std::atomic<uint64_t> folder_id = 0;
};

inline absl::Status ShuttingDown() { return absl::UnavailableError("the server is shutting down"); }

}  // namespace gradpool::server
