// Three shards with one model, in which nothing happens until the history says so.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "base/retry.h"
#include "gradpool/v1/cluster.pb.h"
#include "server/network/fixed_peers.h"
#include "tests/model/simulation/history.h"
#include "tests/server/simulation/stream.h"
#include "tests/support/fake_runtime.h"

namespace gradpool::simulation {

// It stands in for the peers and the disks: notes wait in queues, and checkpoints lie in memory.
class SimulatedCluster {
 public:
  static constexpr int kShards = 3;
  static constexpr absl::Duration kPatience = absl::Seconds(10);

  // The model is named "m".
  SimulatedCluster(History& history, const ModelSpec& spec);
  ~SimulatedCluster();

  std::shared_ptr<Stream> Send(int shard, const CallId& id, v1::AnyRequest request,
                               const wire::PayloadWriter& payload, bool eagerly);

  // The next one of some link.
  void DeliverNote();
  void RunExecutor();
  void PassTime(absl::Duration duration);
  // Until no note and no task is left.
  void Settle();

  // Begins one, which counts once every shard has its share.
  void Checkpoint();
  // The shard loses its streams and its notes, and all return to the last checkpoint.
  void Crash(int shard);

  int crashes() const { return crashes_; }
  uint64_t BytesInFlight() const;
  size_t NumStaged() const;

 private:
  struct Saved {
    SavedModel model;
    std::vector<TableRows> batches;
    bool is_whole = false;
  };
  using Checkpoints = std::array<Saved, kShards>;

  struct Node {
    test::FakeRuntime fake;
    std::unique_ptr<server::FixedPeers> peers;  // Never started, and only asked for names.
    std::unique_ptr<server::Daemon> daemon;
    std::deque<v1::Note> inbox, outbox;  // From shard 0, and to it.
    std::vector<std::weak_ptr<Stream>> streams;
  };

  void Deliver(int shard, bool to_follower);
  Engine::OnFrozen Keep(int shard);
  void KeepBatches(FrozenModel frozen, const std::shared_ptr<Checkpoints>& checkpoint, int shard);
  SavedModel Thaw(int shard) const;
  void Recover();

  History& history_;
  std::array<Node, kShards> nodes_;
  Checkpoints last_;
  std::shared_ptr<Checkpoints> writing_;
  uint64_t generation_ = 0;
  int restoring_ = 0;  // How many followers have yet to.
  int crashes_ = 0;
};

}  // namespace gradpool::simulation
