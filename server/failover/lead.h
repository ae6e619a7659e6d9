// The primary of shard 0, as it keeps the journals of all shards in step.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradpool/v1/cluster.pb.h"
#include "server/failover/journal.h"
#include "server/saving/departure.h"

namespace gradpool::failover {

// Numbers the entries, and confirms each once every shard has secured it.
//
// Whenever any shard has a new primary, a generation begins. The lead asks each shard how far its
// journal goes, and cuts them all where the shortest ends. Nothing that was confirmed is lost by
// that, since every shard had secured it. If a shard has no state, all return to a checkpoint.
class Lead {
 public:
  struct Events {
    // Calls may be decided, or with 0 may not.
    std::function<void(uint64_t generation)> on_open;
    // Restored is to follow, with the same generation.
    std::function<void(const server::Loss&)> on_loss;
    std::function<void(int shard, const v1::Note&)> on_note;
  };

  Lead(const Desk& desk, Journal& journal, Replica& replica, int64_t term, Events events);

  void Hear(const View& view);
  void Restored(uint64_t generation);
  void Receive(const Contact& from, const Letter& letter);
  void Advance();

  // Requires that it is open. An entry that was decided needs its model's engine.
  void Append(const std::shared_ptr<Pending>& pending, Engine* engine = nullptr);
  void Tell(int shard, v1::Note note) const;

  // The followers' primaries, by shard.
  std::map<int, Contact> peers() const;
  // What the oldest entry is waiting for, or "".
  std::string Explain() const;

 private:
  enum class State { kSurveying, kRestoring, kCutting, kOpen };

  struct Other {
    Contact primary;
    std::optional<letter::Surveyed> surveyed;
    uint64_t secured = 0;
  };

  void BeginGeneration();
  void Cut();
  void Open();
  void AddSquares(uint64_t model, int shard, double squares);
  void Broadcast(const Letter& letter) const;
  uint64_t SecuredByOthers() const;

  const Desk& desk_;
  Journal& journal_;
  Replica& replica_;
  const Events events_;
  uint64_t generation_;  // The term, and below it a count. So a later leader's are higher.
  State state_ = State::kSurveying;
  bool has_begun_ = false;
  bool is_restore_due_ = false;
  uint64_t cut_index_ = 0;
  std::map<int, Other> others_;
  std::map<uint64_t, std::map<int, double>> squares_;  // By model and shard.
};

}  // namespace gradpool::failover
