#include "client/shared_memory.h"

#include <algorithm>
#include <utility>

#include "base/threads/clock.h"
#include "gradpool/v1/service.pb.h"

namespace gradpool::client {
namespace {

constexpr absl::Duration kTryEvery = absl::Seconds(10);
constexpr size_t kMostCallsRemembered = 1024;

}  // namespace

std::shared_ptr<SegmentPool> SharedMemory::pool() {
  std::shared_ptr<SegmentPool> broken;  // Destroyed after the lock is released.
  MutexLock lock(mu_);
  if (pool_ && pool_->is_broken()) {
    broken = std::move(pool_);
    trouble_ = absl::UnavailableError("it has restarted, or refused a segment");
    is_lost_ = true;
  }
  return pool_;
}

absl::Status SharedMemory::trouble() {
  MutexLock lock(mu_);
  return trouble_;
}

void SharedMemory::NoteMoves(uint64_t moves) {
  MutexLock lock(mu_);
  if (moves <= moves_) return;
  moves_ = moves;
  is_lost_ = true;
  if (pool_) pool_->Break();
}

bool SharedMemory::WantsOffer() {
  MutexLock lock(mu_);
  return is_lost_ || MonotonicNow() >= next_try_;
}

void SharedMemory::OnOffer(const v1::SharedMemoryOffer* offer) {
  const std::string socket = offer != nullptr ? offer->socket_name() : "";
  MutexLock one_at_a_time(opening_);
  {
    MutexLock lock(mu_);
    is_lost_ = false;
    if (pool_ || (socket == last_socket_ && MonotonicNow() < next_try_)) return;
    last_socket_ = socket;
    next_try_ = MonotonicNow() + kTryEvery;
  }
  auto pool = offer != nullptr ? SegmentPool::Open(*offer)
                               : absl::FailedPreconditionError("it offers none");
  MutexLock lock(mu_);
  trouble_ = pool.status();
  pool_ = std::move(pool).value_or(nullptr);
}

uint64_t SharedMemory::ExpectedBytes(const std::string& call) {
  MutexLock lock(mu_);
  const auto found = expected_bytes_.find(call);
  return found == expected_bytes_.end() ? 0 : found->second;
}

void SharedMemory::NoteBytes(const std::string& call, uint64_t bytes) {
  MutexLock lock(mu_);
  if (expected_bytes_.size() >= kMostCallsRemembered) expected_bytes_.clear();
  uint64_t& expected = expected_bytes_[call];
  expected = std::max(bytes, expected - expected / 16);
}

}  // namespace gradpool::client
