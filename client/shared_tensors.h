// Shared memory that the caller's tensors lie in: gradient buffers, and results.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/threads/mutex.h"
#include "client/segment_pool.h"

namespace gradpool::client {

// Below this, copying a result is cheaper than mapping it.
inline constexpr uint64_t kLeastMappedBytes = uint64_t{1} << 20;

// A segment that the caller writes gradients into. Thread-safe.
class SharedBuffer {
 public:
  // Null if no more can be had.
  static std::shared_ptr<SharedBuffer> Create(uint64_t bytes);
  // The one that has the byte at `data`, or null.
  static std::shared_ptr<SharedBuffer> Holding(const std::byte* data);
  ~SharedBuffer();

  std::byte* data() const { return segment_->data(); }
  bool Has(const std::byte* begin, uint64_t bytes) const;

  // The id under which the pool's server has it, or 0 if it cannot.
  uint64_t AttachTo(const std::shared_ptr<SegmentPool>& pool);
  // Leaves the present contents to a server that may yet read them. It is plain memory from now on.
  void StopSharing();

 private:
  explicit SharedBuffer(std::unique_ptr<wire::Segment> segment) : segment_(std::move(segment)) {}
  void DetachFromAll() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::unique_ptr<wire::Segment> segment_;
  Mutex mu_;
  std::vector<std::weak_ptr<SegmentPool>> pools_ ABSL_GUARDED_BY(mu_);
};

// Gives the caller a segment that a response has been written to. It behaves as private memory
// would: after a fork, neither process sees what the other does with it.
std::shared_ptr<std::byte> HandOver(std::shared_ptr<SegmentPool::Rental> inbox);

// Room for a result from one of the pool's segments, as HandOver gives it. Null if there is no pool
// or no segment, or if the result is too small to be worth one.
std::shared_ptr<std::byte> RoomForResult(SegmentPool* pool, uint64_t bytes);

// As SharedBuffer::StopSharing, for the handed-over segment that has the byte at `data`.
void StopSharingResult(const std::byte* data);

// If the byte at `data` is in a segment that has been handed over and is still shared, calls `use`,
// during which no fork happens. Returns what keeps the segment from being reused, or else null.
std::shared_ptr<std::byte> UseResultAt(const std::byte* data,
                                       absl::FunctionRef<void(SegmentPool::Rental&)> use);

}  // namespace gradpool::client
