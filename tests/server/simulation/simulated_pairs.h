// Shards with standbys, in which nothing happens until the history says so.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "server/failover/member.h"
#include "server/failover/packing.h"
#include "tests/model/simulation/history.h"
#include "tests/server/simulation/stream.h"
#include "tests/support/fake_runtime.h"

namespace gradpool::simulation {

// The real members, handlers and models, with stand-ins for etcd and for the couriers. Each shard
// has two places, in which a daemon that has died or is over is soon replaced. The cluster starts
// with the model "m" and the dense float64 accumulator "a", and must never need a checkpoint.
class SimulatedPairs {
 public:
  SimulatedPairs(History& history, ModelSpec spec, int shards);
  ~SimulatedPairs();

  // The place of the daemon that etcd names as the shard's primary.
  int PrimaryOf(int shard) const;
  // Null if nothing can be reached there.
  std::shared_ptr<Stream> Send(int place, const CallId& id, v1::AnyRequest request,
                               const wire::PayloadWriter& payload, bool eagerly);

  // Each does one thing, to some daemon.
  void RunMember();
  void RunExecutor();
  void DeliverLetter();
  void ServeEtcd();
  void LandLateProposal();
  void PassTime();

  // These three spare a daemon whose shard could not do without it.
  void Kill();
  void KillPrimaries();
  void HandOver();
  void Freeze();
  void CutLink();
  void CutFromEtcd();
  void HealOne();

  // Ends all faults, and lets time pass until every shard has a standby that is ready.
  void Heal();
  // Until nothing is left to do but wait.
  void Settle();

 private:
  class Node;

  struct Proposal {
    uint64_t from;
    int shard;
    failover::Seats seats;
    std::vector<uint64_t> absent;
  };
  struct Lease {
    failover::View::Present daemon;
    absl::Duration ends;
  };
  struct Link {
    std::deque<std::pair<std::string, wire::PayloadReader>> letters;
    absl::Duration last_heard;
  };

  Node& SomeNode();
  Node* Find(uint64_t id) const;
  bool CanTalk(const Node* from, const Node* to) const;
  bool CanSpare(const Node& node) const;
  void Replace(Node& node);
  void Deliver(uint64_t from, uint64_t to);
  void Serve(Node& node, bool reliably);
  void Land(const Proposal& proposal);
  void Pass(absl::Duration duration);

  History& history_;
  const ModelSpec spec_;
  const int shards_;
  absl::Duration now_;                         // Each daemon's clock is off by some hours.
  std::vector<std::unique_ptr<Node>> places_;  // Two for each shard.
  uint64_t last_id_ = 0;
  int restores_ = 0;

  std::map<std::pair<uint64_t, uint64_t>, Link> links_;  // From and to.
  std::set<std::pair<uint64_t, uint64_t>> cut_;          // The lower id first.
  std::set<uint64_t> vanished_;  // Dead, with nothing to refuse a connection.
  absl::Duration faults_began_;

  std::map<int, failover::Seats> seats_;
  std::map<uint64_t, Lease> leases_;
  int64_t revision_ = 0;
  std::vector<Proposal> late_;
};

}  // namespace gradpool::simulation
