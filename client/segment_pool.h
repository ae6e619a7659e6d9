// The shared memory between this client and one server process.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/threads/mutex.h"
#include "wire/shared_memory/segment.h"

namespace gradpool::v1 {
class SharedMemoryOffer;
}

namespace gradpool::wire {
class Shortcut;
}

namespace gradpool::client {

// The socket over which the server gets segments, and a pool of those that it has. When it is
// destroyed the server forgets them all. Thread-safe.
class SegmentPool : public std::enable_shared_from_this<SegmentPool> {
 public:
  // A segment of the pool. It goes back when the last holder lets go, unless it has been spoiled.
  struct Rental {
    std::unique_ptr<wire::Segment> segment;
    uint64_t id = 0;
    std::atomic<bool> is_spoiled = false;  // Another process may yet read it or write to it.
    absl::Time idle_since;
    std::weak_ptr<SegmentPool> pool;
    bool is_filled_here = false;  // And not by the server.
  };

  // Waits briefly for the server. Fails, saying why, if it is not on this host.
  static absl::StatusOr<std::shared_ptr<SegmentPool>> Open(const v1::SharedMemoryOffer& offer);

  // One with no server, whose segments this process fills.
  static std::shared_ptr<SegmentPool> ForOwnUse();

  ~SegmentPool();

  // Null if no more can be had.
  std::shared_ptr<Rental> Rent(uint64_t bytes);
  // Whether over half of those that can be had are rented.
  bool IsMostlyRented();
  // Frees the segments that have lain unused for a minute, or whose place is needed.
  void Trim();

  // For a segment that is not the pool's. Whether the message could be sent.
  bool Attach(const wire::Segment& segment);
  void Detach(uint64_t id);

  // Null if no more can be had. The server has yet to be told the id on a stream.
  std::shared_ptr<const wire::Shortcut> OpenShortcut(uint64_t id);

  bool is_broken() const { return is_broken_; }
  // Finds out whether the server has gone.
  void Probe();
  void Break() { is_broken_ = true; }

 private:
  SegmentPool(Descriptor socket, const v1::SharedMemoryOffer& offer);
  bool Send(uint64_t id, const Descriptor& file);
  std::unique_ptr<Rental> TakeIdle(uint64_t bytes);
  std::unique_ptr<Rental> NewRental(uint64_t bytes);
  void Return(std::unique_ptr<Rental> rental);
  void Discard(std::unique_ptr<Rental> rental);

  const Descriptor socket_;
  const std::string socket_name_;
  const std::string password_;
  const std::shared_ptr<int> shortcuts_ = std::make_shared<int>();  // Each of them holds this.
  std::atomic<bool> is_broken_ = false;
  std::atomic<int> rentals_ = 0;  // Idle or not.

  Mutex mu_;
  std::vector<std::unique_ptr<Rental>> idle_ ABSL_GUARDED_BY(mu_);  // Oldest first.
};

}  // namespace gradpool::client
