#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/threads/mutex.h"

namespace gradpool {

// Divides one limit between stored state, which stays, and data in flight, which passes. It counts
// bytes and allocates none. Thread-safe. Create it with std::make_shared.
class MemoryBudget : public std::enable_shared_from_this<MemoryBudget> {
  enum class Kind { kStored, kInFlight, kLent };

 public:
  // Bytes that are counted until this is destroyed. It may outlive the budget's other users.
  class Charge {
   public:
    Charge() = default;
    Charge(Charge&& other) noexcept { *this = std::move(other); }
    Charge& operator=(Charge&& other) noexcept;
    ~Charge() { Release(); }

    uint64_t bytes() const { return bytes_; }
    void Release();

    // Changes stored state's size, as Store would judge it. Shrinking cannot fail.
    absl::Status Resize(uint64_t bytes, std::string_view what);
    // The same for memory that cannot be refused any more.
    void ForceResize(uint64_t bytes);

   private:
    friend class MemoryBudget;
    std::shared_ptr<MemoryBudget> budget_;
    uint64_t bytes_ = 0;
    uint64_t headroom_ = 0;
    Kind kind_ = Kind::kInFlight;
  };

  // Runs on whichever thread frees the memory, so it should only hand the charge over.
  using Granted = std::function<void(absl::StatusOr<Charge>)>;
  using Ticket = uint64_t;

  struct Usage {
    uint64_t limit, stored, in_flight;
    size_t waiting;
  };

  explicit MemoryBudget(uint64_t limit) : limit_(limit) {}

  // Counts stored state. `headroom` is what its owner must be able to have in flight, and no later
  // state may take that away. ResourceExhausted, naming `what`, if there is no room for both. Data
  // that is in flight at the moment does not count against it.
  absl::StatusOr<Charge> Store(uint64_t bytes, uint64_t headroom, std::string_view what);
  // What Store would say, for state that will be forced in later. It runs no callback.
  absl::Status CheckRoom(uint64_t bytes, std::string_view what, uint64_t headroom = 0) const;
  // No stored state yet, to be resized.
  Charge StoreNothing();
  // As the headroom of Store, whether or not there is so much room now.
  Charge KeepRoom(uint64_t headroom);
  // For stored state that a reader is to keep even if it is replaced. No value unless all that is
  // lent could be held at once, and still leave the headroom.
  std::optional<Charge> TryLend(uint64_t bytes);

  // Counts data in flight, if there is room and nobody waits. Otherwise ResourceExhausted.
  absl::StatusOr<Charge> TryReserve(uint64_t bytes, std::string_view what);
  // ResourceExhausted if the stored state alone leaves too little for so much in flight.
  absl::Status CheckCouldReserve(uint64_t bytes) const;
  // Waits for room, first come first served; `granted` may run inside this call. It gets
  // ResourceExhausted as soon as the stored state alone leaves too little.
  Ticket Reserve(uint64_t bytes, Granted granted, bool is_on_slow_link = false);
  // Whether a reservation waits that is not on a slow link.
  bool HoldsUpAFastCall() const;
  // Whether the reservation was still waiting. If so, its callback never runs.
  bool Cancel(Ticket ticket);
  // Counts passing data that exists already, even beyond the limit.
  Charge Hold(uint64_t bytes);

  Usage usage() const;

 private:
  struct Waiter {
    Ticket ticket;
    uint64_t bytes;
    Granted granted;
    bool is_on_slow_link;
  };

  uint64_t& CountOf(Kind kind) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  Charge NewCharge(uint64_t bytes, Kind kind, uint64_t headroom = 0)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool HasRoomToStore(uint64_t bytes, uint64_t headroom) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  uint64_t Headroom() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  uint64_t Unstored() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool HasRoomInFlight(uint64_t bytes) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status CheckRoomToStore(uint64_t bytes, uint64_t headroom, std::string_view what) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Exhausted(std::string_view what, std::string_view need) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void ServeWaiters() ABSL_LOCKS_EXCLUDED(mu_);

  const uint64_t limit_;
  mutable Mutex mu_;
  uint64_t stored_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t in_flight_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t lent_ ABSL_GUARDED_BY(mu_) = 0;
  std::multiset<uint64_t> headrooms_ ABSL_GUARDED_BY(mu_);
  std::list<Waiter> waiters_ ABSL_GUARDED_BY(mu_);
  Ticket last_ticket_ ABSL_GUARDED_BY(mu_) = 0;
};

using Charge = MemoryBudget::Charge;

}  // namespace gradpool
