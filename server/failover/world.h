// All that the failover protocol has of the outside world, so that a test can supply it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "server/daemon.h"
#include "server/failover/letters.h"

namespace gradpool::failover {

// What etcd holds of one shard.
struct Seats {
  // Nobody, after a primary has stopped with its last checkpoint.
  Contact primary;
  // It has all that has been confirmed, and nothing more can be without it while it is listed.
  Contact standby;
  int64_t term = 0;        // Rises with each new primary.
  int64_t checkpoint = 0;  // The newest in the primary's folder.
  int64_t revision = 0;    // etcd's. 0 if it holds nothing of the shard.

  bool operator==(const Seats&) const = default;
};

// One reading of all that etcd holds of the cluster.
struct View {
  // A daemon whose lease has not run out.
  struct Present {
    Contact contact;
    int shard = 0;
  };

  Seats SeatsOf(int shard) const { return shards.contains(shard) ? shards.at(shard) : Seats(); }

  std::map<int, Seats> shards;
  std::vector<Present> present;  // In the order of their coming.
  // This daemon is among those until then at least, by its own clock.
  absl::Time lease_ends = absl::InfinitePast();
};

// etcd. It gives the member a View now and then, and soon after each of these. Thread-safe.
class Arbiter {
 public:
  virtual ~Arbiter() = default;

  virtual void Refresh() = 0;
  // Replaces the shard's seats if they are still at `seats.revision`, and none of the daemons with
  // the ids `absent` is present. It may be lost, or take effect at any later time.
  virtual void Propose(Seats seats, std::vector<uint64_t> absent) = 0;
  // Why the last request failed, or OK.
  virtual absl::Status status() const = 0;
};

// Between two lives of daemons, letters arrive in order and each once. Thread-safe.
class Courier {
 public:
  struct Hearing {
    absl::Duration silence;  // In the direction that has been quiet for longer.
    bool is_gone = false;    // Its address refuses a connection, or another daemon answers there.
    std::string why;
  };

  virtual ~Courier() = default;

  // Only queues. Returns the bytes that the letter takes.
  virtual uint64_t Send(const Contact& to, const Letter& letter) = 0;
  // The first call, or letter, begins the pings.
  virtual Hearing Listen(const Contact& to) = 0;
  // Any other daemon that has fallen silent may lose the letters that wait for it.
  virtual void Keep(const std::set<uint64_t>& ids) = 0;
};

// What the parts of a member share. They run on its thread alone, and need no locks.
struct Desk {
  absl::Time Now() const { return daemon.runtime.clock.Now(); }

  server::Daemon& daemon;
  const Contact self;
  Courier& courier;
  Arbiter& arbiter;
  // Has the task run on the member's thread, unless the member is over by then. It only queues,
  // and it and its copies may be called from any thread, under any lock, at any time.
  std::function<void(std::function<void()>)> post;
  // This daemon's state is of no more use. As `post`, from any thread.
  std::function<void(const absl::Status& why)> fail;
};

}  // namespace gradpool::failover
