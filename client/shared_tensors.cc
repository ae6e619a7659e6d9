#include "client/shared_tensors.h"

#include <pthread.h>

#include <algorithm>
#include <functional>
#include <map>

#include "wire/network/channel.h"

namespace gradpool::client {
namespace {

// Each takes a file descriptor.
constexpr size_t kMostBuffers = 64;

// All of them in this process.
struct Held {
  struct Buffer {
    wire::Segment* segment;
    std::weak_ptr<SharedBuffer> owner;
  };

  struct Result {
    SegmentPool::Rental* rental;
    std::weak_ptr<std::byte> owner;
  };

  Mutex mu;  // Held across a fork.
  std::map<const std::byte*, Buffer> buffers ABSL_GUARDED_BY(mu);
  std::map<const std::byte*, Result> results ABSL_GUARDED_BY(mu);
};

Held& TheHeld();

void MakePrivate(SegmentPool::Rental& result) {
  result.is_spoiled = true;
  result.segment->MakePrivate();
}

void BeforeFork() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  TheHeld().mu.Lock();
  for (const auto& [data, result] : TheHeld().results) MakePrivate(*result.rental);
}

void InParent() ABSL_NO_THREAD_SAFETY_ANALYSIS { TheHeld().mu.Unlock(); }

void InChild() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  for (const auto& [data, buffer] : TheHeld().buffers) buffer.segment->MakePrivate();
  TheHeld().mu.Unlock();
}

Held& TheHeld() {
  // Never destroyed: a tensor may be released while the process exits.
  static Held* const held = [] {
    pthread_atfork(BeforeFork, InParent, InChild);
    return new Held;
  }();
  return *held;
}

}  // namespace

std::shared_ptr<SharedBuffer> SharedBuffer::Create(uint64_t bytes) {
  auto segment = wire::Segment::Create(bytes);
  if (!segment.ok()) return nullptr;
  std::shared_ptr<SharedBuffer> buffer(new SharedBuffer(*std::move(segment)));
  Held& held = TheHeld();
  MutexLock lock(held.mu);
  if (held.buffers.size() >= kMostBuffers) return nullptr;
  held.buffers[buffer->data()] = {buffer->segment_.get(), buffer};
  return buffer;
}

std::shared_ptr<SharedBuffer> SharedBuffer::Holding(const std::byte* data) {
  Held& held = TheHeld();
  MutexLock lock(held.mu);
  const auto next = held.buffers.upper_bound(data);
  if (next == held.buffers.begin()) return nullptr;
  const auto& [begin, buffer] = *std::prev(next);
  return std::less()(data, begin + buffer.segment->size()) ? buffer.owner.lock() : nullptr;
}

SharedBuffer::~SharedBuffer() {
  {
    Held& held = TheHeld();
    MutexLock lock(held.mu);
    held.buffers.erase(data());
  }
  if (!wire::CheckNotForked().ok()) return;
  MutexLock lock(mu_);
  DetachFromAll();
}

bool SharedBuffer::Has(const std::byte* begin, uint64_t bytes) const {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(begin) - reinterpret_cast<uintptr_t>(data());
  return offset <= segment_->size() && bytes <= segment_->size() - offset;
}

uint64_t SharedBuffer::AttachTo(const std::shared_ptr<SegmentPool>& pool) {
  MutexLock lock(mu_);
  const auto is_it = [&](const auto& known) { return known.lock() == pool; };
  if (segment_->id() == 0 || std::ranges::any_of(pools_, is_it)) return segment_->id();
  if (!pool->Attach(*segment_)) return 0;
  std::erase_if(pools_, [](const auto& known) { return known.expired(); });
  pools_.push_back(pool);
  return segment_->id();
}

void SharedBuffer::StopSharing() {
  MutexLock lock(mu_);
  DetachFromAll();
  Held& held = TheHeld();
  MutexLock no_fork(held.mu);
  segment_->MakePrivate();
}

void SharedBuffer::DetachFromAll() {
  for (const auto& known : std::exchange(pools_, {})) {
    if (const auto pool = known.lock()) pool->Detach(segment_->id());
  }
}

std::shared_ptr<std::byte> HandOver(std::shared_ptr<SegmentPool::Rental> inbox) {
  Held& held = TheHeld();
  SegmentPool::Rental* const rental = inbox.get();
  auto release = [&held, inbox = std::move(inbox)](std::byte* data) mutable {
    const auto returned = std::move(inbox);  // Goes back after the lock is released.
    MutexLock lock(held.mu);
    held.results.erase(data);
  };
  std::shared_ptr<std::byte> owner(rental->segment->data(), std::move(release));
  MutexLock lock(held.mu);
  held.results[owner.get()] = {rental, owner};
  return owner;
}

std::shared_ptr<std::byte> RoomForResult(SegmentPool* pool, uint64_t bytes) {
  if (pool == nullptr || bytes < kLeastMappedBytes) return nullptr;
  std::shared_ptr<SegmentPool::Rental> rental = pool->Rent(bytes);
  return rental ? HandOver(std::move(rental)) : nullptr;
}

void StopSharingResult(const std::byte* data) { UseResultAt(data, MakePrivate); }

std::shared_ptr<std::byte> UseResultAt(const std::byte* data,
                                       absl::FunctionRef<void(SegmentPool::Rental&)> use) {
  Held& held = TheHeld();
  MutexLock lock(held.mu);
  const auto next = held.results.upper_bound(data);
  if (next == held.results.begin()) return nullptr;
  const auto& [begin, result] = *std::prev(next);
  const wire::Segment& segment = *result.rental->segment;
  if (segment.id() == 0 || !std::less()(data, begin + segment.size())) return nullptr;
  std::shared_ptr<std::byte> owner = result.owner.lock();
  if (owner) use(*result.rental);
  return owner;
}

}  // namespace gradpool::client
