// The primary of a shard other than the first, as it keeps its journal in step with shard 0's.
#pragma once

#include <cstdint>
#include <functional>

#include "gradpool/v1/cluster.pb.h"
#include "server/failover/journal.h"

namespace gradpool::failover {

// Gives shard 0's entries this shard's parts, and says which it has secured. It hears only the
// leader with the latest generation, so one that has been deposed can order nothing.
class Follow {
 public:
  struct Events {
    std::function<void(uint64_t generation)> on_generation;
    std::function<void(const v1::Note&)> on_note;
  };

  Follow(const Desk& desk, Journal& journal, Replica& replica, Events events)
      : desk_(desk), journal_(journal), replica_(replica), events_(std::move(events)) {}

  const Contact& leader() const { return leader_; }

  void Receive(const Contact& from, Letter letter);
  void Advance();
  void Tell(const v1::Note& note) const;

 private:
  void OnSurvey(const Contact& from, const letter::Survey& survey);
  void OnEntry(Entry entry);
  void OnDecided(const std::shared_ptr<Pending>& pending);
  void OnCreated(const std::shared_ptr<Pending>& pending);

  const Desk& desk_;
  Journal& journal_;
  Replica& replica_;
  const Events events_;
  Contact leader_;
  uint64_t generation_ = 0;
  bool has_cut_ = false;  // In this generation.
  uint64_t told_secured_ = 0;
};

}  // namespace gradpool::failover
