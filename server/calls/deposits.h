// Gradients that one of a worker's processes has sent for another's push to include.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "base/memory/memory_budget.h"
#include "base/threads/clock.h"
#include "base/threads/mutex.h"
#include "gradpool/tensor.h"

namespace gradpool::server {

struct Deposit {
  NamedGradients gradients;
  bool is_rounded = false;
  Charge reservation;
  // From MemoryBudget::TryLend, so that deposits always leave room for the push that they await.
  Charge room;
};

// A deposit is no part of any model: it changes nothing until a push has taken it. One that no push
// comes for is dropped after five minutes. Thread-safe. Create it with std::make_shared.
class Deposits : public std::enable_shared_from_this<Deposits> {
 public:
  explicit Deposits(Clock& clock) : clock_(clock) {}

  // Replaces any with this id.
  void Put(uint64_t id, Deposit deposit);
  std::optional<Deposit> Take(uint64_t id);

 private:
  struct Entry {
    Deposit deposit;
    Clock::TimerId expiry = 0;
  };

  Clock& clock_;
  Mutex mu_;
  absl::flat_hash_map<uint64_t, Entry> entries_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool::server
