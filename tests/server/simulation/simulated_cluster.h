// Three shards with one model, in which nothing happens until the history says so.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "base/retry.h"
#include "gradpool/v1/cluster.pb.h"
#include "server/calls/call.h"
#include "server/network/peers.h"
#include "tests/model/simulation/history.h"
#include "tests/support/fake_runtime.h"

namespace gradpool::simulation {

// One part of one attempt, as its Exchange stream would carry it.
class Stream final : public server::Caller {
 public:
  using Answer = absl::StatusOr<std::shared_ptr<server::Reply>>;

  Stream(Executor& executor, std::shared_ptr<std::byte> payload, bool is_eager)
      : strand_(std::make_shared<Strand>(executor)),
        payload_(std::move(payload)),
        is_eager_(is_eager) {}

  void Start(const server::CallPtr& call);
  // Does nothing unless the server is waiting for it.
  void SendPayload();
  void Cut();

  bool has_room() const { return has_room_; }
  bool is_whole() const { return payload_ == nullptr; }
  bool is_cut() const { return is_cut_; }
  const std::optional<Answer>& answer() const { return answer_; }

 private:
  void Post(std::function<void()> task, size_t bytes) override {
    strand_->Run(std::move(task), bytes);
  }
  void ReceivePayload() override;
  void SendNotice(const std::string& /*text*/) override {}
  void Send(Answer reply) override;

  const std::shared_ptr<Strand> strand_;
  std::shared_ptr<std::byte> payload_;
  const bool is_eager_;
  server::CallPtr call_;
  bool has_room_ = false;
  bool is_cut_ = false;
  std::optional<Answer> answer_;
};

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
    std::unique_ptr<server::Peers> peers;  // Never started, and only asked for names.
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
