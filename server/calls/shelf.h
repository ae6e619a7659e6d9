// What one call leaves on a daemon for a later one to take.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/threads/clock.h"
#include "base/threads/mutex.h"

namespace gradpool::server {

// An item is no part of any model: it changes nothing until a call has taken it. One that no call
// comes for is dropped after five minutes. Thread-safe. Create it with std::make_shared.
template <typename Item>
class Shelf : public std::enable_shared_from_this<Shelf<Item>> {
 public:
  explicit Shelf(Clock& clock) : clock_(clock) {}

  // Replaces any with this id.
  void Put(uint64_t id, Item item) {
    const auto drop = [weak = this->weak_from_this(), id] {
      if (const auto self = weak.lock()) self->Take(id);
    };
    Entry entry = {std::move(item), clock_.At(clock_.Now() + absl::Minutes(5), drop)};
    {
      MutexLock lock(mu_);
      std::swap(entries_[id], entry);
    }
    // Releasing a charge may run other calls, so what was replaced goes with no lock held.
    if (entry.expiry != 0) clock_.Cancel(entry.expiry);
  }

  std::optional<Item> Take(uint64_t id) {
    typename decltype(entries_)::node_type found;
    {
      MutexLock lock(mu_);
      found = entries_.extract(id);
    }
    if (!found) return std::nullopt;
    clock_.Cancel(found.mapped().expiry);
    return std::move(found.mapped().item);
  }

 private:
  struct Entry {
    Item item;
    Clock::TimerId expiry = 0;
  };

  Clock& clock_;
  Mutex mu_;
  absl::flat_hash_map<uint64_t, Entry> entries_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool::server
