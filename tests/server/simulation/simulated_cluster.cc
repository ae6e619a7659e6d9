#include "tests/server/simulation/simulated_cluster.h"

#include <utility>

#include "server/cluster/follower.h"
#include "server/cluster/leader.h"

namespace gradpool::simulation {
namespace {

absl::Status Recovering() { return Retryable(absl::UnavailableError("recovering")); }

// Incarnations that no worker guesses, and that are the same in each replay.
uint64_t IdentityIn(uint64_t generation) { return 1000 + generation; }

}  // namespace

SimulatedCluster::SimulatedCluster(History& history, const ModelSpec& spec) : history_(history) {
  const Placement placement(spec, kShards);
  for (int shard = 0; shard < kShards; ++shard) {
    Node& node = nodes_[shard];
    const ServerOptions options = {.shards = {"a", "b", "c"}, .shard = shard};
    node.peers =
        std::make_unique<server::FixedPeers>(options, nullptr, server::FixedPeers::Listeners());
    node.daemon = std::make_unique<server::Daemon>(options, node.fake.runtime());
    node.daemon->peers = node.peers.get();
    last_[shard].model.spec = spec;
    for (const auto& [name, value] : placement.ShareOf(spec, shard).variables) {
      last_[shard].model.variables[name] = Tensor::Zeros(value.dtype(), value.shape());
    }
    if (shard == 0) {
      node.daemon->leader = cluster::Leader::Create(
          kShards, node.fake.clock, kPatience,
          [this](int to, const v1::Note& note) { nodes_[to].inbox.push_back(note); });
      continue;
    }
    node.daemon->follower = std::make_shared<cluster::Follower>(
        node.daemon->shard, node.daemon->registry,
        [&node](const v1::Note& note) { node.outbox.push_back(note); },
        [this, shard](const std::string& /*name*/) { return Keep(shard); });
  }
  Recover();
}

SimulatedCluster::~SimulatedCluster() {
  for (int shard = 0; shard < kShards; ++shard) Crash(shard);
  for (Node& node : nodes_) node.fake.executor.RunAll();
}

std::shared_ptr<Stream> SimulatedCluster::Send(int shard, const CallId& id, v1::AnyRequest request,
                                               const wire::PayloadWriter& payload, bool eagerly) {
  history_.Log(
      absl::StrFormat("call %d.%d.%d reaches shard %d", id.lane, id.sequence, id.attempt, shard));
  auto stream = Stream::Open(*nodes_[shard].daemon, id, std::move(request), payload, eagerly);
  nodes_[shard].streams.push_back(stream);
  return stream;
}

void SimulatedCluster::DeliverNote() {
  const auto shard = static_cast<int>(history_.Between(1, kShards - 1));
  Deliver(shard, history_.Percent(60));
}

void SimulatedCluster::Deliver(int shard, bool to_follower) {
  Node& node = nodes_[shard];
  std::deque<v1::Note>& queue = to_follower ? node.inbox : node.outbox;
  if (queue.empty()) return;
  const v1::Note note = std::move(queue.front());
  queue.pop_front();
  history_.Log(absl::StrFormat("%s shard %d: note of kind %d about call %d.%d.%d",
                               to_follower ? "to" : "from", shard, note.kind_case(), note.lane(),
                               note.sequence(), note.attempt()));
  if (note.has_total_squares()) history_.Reached("a step waited for the norm");
  server::Daemon& first = *nodes_[0].daemon;
  if (!to_follower) return first.leader->Receive(shard, note);
  cluster::Follower& follower = *node.daemon->follower;
  if (!note.has_chore()) return follower.Receive(note);

  follower.BeginGeneration(note.generation(), Recovering());
  if (note.generation() != generation_) return;
  const uint64_t identity = IdentityIn(generation_);
  const auto restore = [&](int on) -> server::Objects {
    const server::Daemon& daemon = *nodes_[on].daemon;
    return {
        {"m", HostedModel::Restore(Thaw(on), identity, daemon.runtime, daemon.TiesOf("m", identity))
                  .value()}};
  };
  follower.Open(generation_, restore(shard));
  if (--restoring_ == 0) first.registry.Reopen(restore(0));
}

void SimulatedCluster::RunExecutor() {
  nodes_[history_.Between(0, kShards - 1)].fake.executor.RunAll();
}

void SimulatedCluster::PassTime(absl::Duration duration) {
  history_.Log("time passes");
  for (Node& node : nodes_) node.fake.clock.Advance(duration);
}

void SimulatedCluster::Settle() {
  const auto is_idle = [](const Node& node) {
    return node.inbox.empty() && node.outbox.empty() && node.fake.executor.is_idle();
  };
  while (!std::ranges::all_of(nodes_, is_idle)) {
    for (int shard = 0; shard < kShards; ++shard) {
      Deliver(shard, /*to_follower=*/true);
      Deliver(shard, /*to_follower=*/false);
      nodes_[shard].fake.executor.RunAll();
    }
  }
}

void SimulatedCluster::Checkpoint() {
  const auto model = nodes_[0].daemon->registry.FindModel("m");
  if (writing_ != nullptr || !model.ok()) return;
  writing_ = std::make_shared<Checkpoints>();
  (*model)->Freeze(Keep(0));
}

Engine::OnFrozen SimulatedCluster::Keep(int shard) {
  return [this, shard, checkpoint = writing_](absl::StatusOr<FrozenModel> frozen) {
    if (!frozen.ok() || checkpoint == nullptr) return;
    (*checkpoint)[shard].model = frozen->saved;
    KeepBatches(*std::move(frozen), checkpoint, shard);
  };
}

void SimulatedCluster::KeepBatches(FrozenModel frozen,
                                   const std::shared_ptr<Checkpoints>& checkpoint, int shard) {
  const auto ask = frozen.tables.at("t");
  ask([this, frozen = std::move(frozen), checkpoint,
       shard](const absl::StatusOr<std::optional<TableRows>>& batch) {
    if (!batch.ok() || checkpoint != writing_) return;
    Saved& saved = (*checkpoint)[shard];
    saved.is_whole = !batch->has_value();
    if (!saved.is_whole) {
      saved.batches.push_back(**batch);
      return KeepBatches(frozen, checkpoint, shard);
    }
    if (!std::ranges::all_of(*checkpoint, &Saved::is_whole)) return;
    history_.Reached("a checkpoint was completed");
    last_ = *std::exchange(writing_, nullptr);
  });
}

SavedModel SimulatedCluster::Thaw(int shard) const {
  SavedModel saved = last_[shard].model;
  saved.tables["t"] = [left = last_[shard].batches]() mutable {
    std::optional<TableRows> batch;
    if (!left.empty()) batch = left.back();
    if (!left.empty()) left.pop_back();
    return batch;
  };
  return saved;
}

void SimulatedCluster::Crash(int shard) {
  ++crashes_;
  history_.Log(absl::StrFormat("shard %d crashes", shard));
  if (last_[0].model.step > 0) history_.Reached("a crash went back to a later step than 0");
  Node& node = nodes_[shard];
  for (const auto& weak : std::exchange(node.streams, {})) {
    if (const auto stream = weak.lock()) stream->Cut();
  }
  node.fake.executor.RunAll();
  if (shard > 0) node.daemon->follower->BeginGeneration(0, Recovering());
  node.outbox.clear();
  // Shard 0's notes are lost from some point on, which is another for each follower.
  for (int to = 1; shard == 0 && to < kShards; ++to) {
    nodes_[to].inbox.resize(history_.Between(0, std::ssize(nodes_[to].inbox)));
  }
  Recover();
}

void SimulatedCluster::Recover() {
  server::Daemon& first = *nodes_[0].daemon;
  writing_ = nullptr;
  first.registry.Clear(Recovering());
  first.leader->BeginGeneration(++generation_);
  restoring_ = kShards - 1;
  v1::Note note;
  note.set_generation(generation_);
  note.mutable_chore()->mutable_restore();
  for (int shard = 1; shard < kShards; ++shard) nodes_[shard].inbox.push_back(note);
}

uint64_t SimulatedCluster::BytesInFlight() const {
  uint64_t bytes = 0;
  for (const Node& node : nodes_) bytes += node.fake.budget->usage().in_flight;
  return bytes;
}

size_t SimulatedCluster::NumStaged() const {
  return nodes_[1].daemon->follower->num_staged() + nodes_[2].daemon->follower->num_staged();
}

}  // namespace gradpool::simulation
