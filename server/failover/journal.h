// The entries that a daemon has and has not yet applied.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "base/retry.h"
#include "server/failover/replica.h"

namespace gradpool::failover {

// What a call is told when its entry is dropped. Its retry is decided anew.
inline absl::Status FailingOver() {
  return Retryable(absl::UnavailableError("a shard is failing over"));
}

// An entry is *prepared* once this shard has its tensors, *secured* once no loss of one daemon can
// take it from this shard, and *confirmed* once every shard has secured it and all before it. Only
// then is it applied to the replica, and only then is a caller told of it. So a failover never has
// to undo anything in a share: it only drops entries.
class Journal {
 public:
  Journal(const Desk& desk, Replica& replica) : desk_(desk), replica_(replica) {}

  const std::deque<std::shared_ptr<Pending>>& pending() const { return pending_; }
  // The highest index that it has ever had. None is used twice.
  uint64_t last() const { return last_; }
  uint64_t prepared() const;
  uint64_t secured() const { return secured_; }
  uint64_t confirmed() const { return confirmed_; }
  // As `secured`, but without the cuts, which say nothing of what a failover may keep.
  uint64_t held() const;

  // Its index is above `last`. A Cut takes effect at once.
  void Append(std::shared_ptr<Pending> pending);
  // Adds the entry's pushes to the model's draft, and collects its cargo.
  void Prepare(const std::shared_ptr<Pending>& pending, Engine& engine) const;
  // Fills in the image of the model that the entry creates.
  void PrepareCreation(const std::shared_ptr<Pending>& pending,
                       const std::shared_ptr<Engine>& engine) const;

  void Secure(uint64_t through) { secured_ = std::max(secured_, through); }
  // Applies the entries, or has a later call do so if the replica is not whole.
  void Confirm(uint64_t through);

  // Drops every entry, and the replica's state.
  void Clear(const absl::Status& reason);
  // For a standby whose image has the entries up to `confirmed`.
  void StartAt(uint64_t confirmed) { last_ = secured_ = confirmed_ = confirmed; }

 private:
  void DropAfter(uint64_t index, const absl::Status& reason);

  const Desk& desk_;
  Replica& replica_;
  std::deque<std::shared_ptr<Pending>> pending_;
  uint64_t last_ = 0;
  uint64_t secured_ = 0;
  uint64_t confirmed_ = 0;
};

// Whether a record with such orders must wait for every shard.
bool NeedsEveryShard(const std::vector<Order>& orders);

}  // namespace gradpool::failover
