// A daemon's member, with the real etcd, network and disk that it works on.
#pragma once

#include <functional>
#include <memory>

#include "base/threads/event.h"
#include "base/threads/thread_pool.h"
#include "server/failover/member.h"
#include "server/network/courier.h"
#include "server/network/etcd.h"
#include "server/saving/departure.h"
#include "server/saving/filer.h"

namespace gradpool::server {

class ChoreQueue;
class Gate;

// Use it from one thread. Its methods block.
class Membership {
 public:
  // Gives the daemon its member. `departure.is_superseded` is set once that is over.
  static absl::StatusOr<std::unique_ptr<Membership>> Open(Daemon& daemon, const Gate& gate,
                                                          const wire::Address& bound,
                                                          Departure& departure);
  // The daemon's clock and executor must still run.
  void Close();

  // The folder is null if the daemon saves nothing, and the chores are on shard 0.
  void Tie(std::shared_ptr<checkpoint::Folder> folder, ChoreQueue* chores);
  // Waits a moment for the shard to have a primary, so that daemons take their seats in the order
  // in which they are started. Fails if etcd refuses the daemon.
  absl::Status Start();

  // Whether the member has lost its seat, and the daemon is to start anew.
  bool is_over() { return over_.WaitFor(absl::ZeroDuration()); }
  // What it ended on, if that was a fault of its own.
  const absl::Status& failure() const { return failure_; }

  // Hands the shard over, if there is a standby to take it, and ends the member. `save_and_stop`
  // runs in between, and has nothing to save after a handover.
  absl::Status Stop(const std::function<absl::Status()>& save_and_stop);

 private:
  Membership(Daemon& daemon, Departure& departure) : daemon_(daemon), departure_(departure) {}

  failover::Member::Hooks Hooks();
  void Leave();
  void End();

  Daemon& daemon_;
  Departure& departure_;
  ChoreQueue* chores_ = nullptr;
  std::unique_ptr<Filer> filer_;
  absl::Status failure_;  // Set before `over_`.
  Event over_;
  Event alone_;
  std::unique_ptr<Etcd> etcd_;
  std::unique_ptr<GrpcCourier> courier_;
  std::shared_ptr<failover::Member> member_;
  std::unique_ptr<ThreadPool> thread_ = std::make_unique<ThreadPool>(1);
  // For the filer, so that a slow disk holds up neither the member nor a step.
  std::unique_ptr<ThreadPool> filing_thread_ = std::make_unique<ThreadPool>(1);
};

}  // namespace gradpool::server
