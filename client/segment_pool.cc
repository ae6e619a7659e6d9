#include "client/segment_pool.h"

#include <poll.h>

#include <algorithm>
#include <utility>

#include "base/memory/buffer.h"
#include "base/status.h"
#include "base/threads/clock.h"
#include "gradpool/v1/service.pb.h"
#include "wire/network/channel.h"
#include "wire/shared_memory/segment_socket.h"
#include "wire/shared_memory/shortcut.h"

namespace gradpool::client {
namespace {

// Each takes a file descriptor. A worker needs three: a gradient, and two steps' variables.
constexpr int kMostRentals = 16;
// Each takes one at both ends.
constexpr int kMostShortcuts = 4;
constexpr absl::Duration kLongestIdle = absl::Minutes(1);
// The server has just made its offer, so it is only slow if it takes long.
constexpr absl::Duration kLongestGreeting = absl::Seconds(2);
constexpr int kPollMs = 100;

// Anyone could have bound the name, on a host other than the server's.
absl::Status Greet(const Descriptor& socket, const v1::SharedMemoryOffer& offer) {
  const absl::Time deadline = MonotonicNow() + kLongestGreeting;
  const bool is_sent = wire::SendMessage(socket, offer.password());
  while (is_sent && MonotonicNow() < deadline) {
    pollfd readable = {socket.number(), POLLIN};
    poll(&readable, 1, kPollMs);
    const auto answer = wire::ReceiveMessage(socket);
    if (!answer) continue;
    if (answer->bytes == offer.countersign()) return absl::OkStatus();
    break;
  }
  return absl::UnavailableError("its socket did not answer as it should");
}

}  // namespace

absl::StatusOr<std::shared_ptr<SegmentPool>> SegmentPool::Open(const v1::SharedMemoryOffer& offer) {
  GP_ASSIGN_OR_RETURN(Descriptor socket, wire::ConnectOnHost(offer.socket_name()));
  GP_RETURN_IF_ERROR(wire::Segment::Create(kSystemPageBytes).status());
  GP_RETURN_IF_ERROR(Greet(socket, offer));
  return std::shared_ptr<SegmentPool>(new SegmentPool(std::move(socket), offer));
}

std::shared_ptr<SegmentPool> SegmentPool::ForOwnUse() {
  return std::shared_ptr<SegmentPool>(new SegmentPool(Descriptor(), {}));
}

SegmentPool::SegmentPool(Descriptor socket, const v1::SharedMemoryOffer& offer)
    : socket_(std::move(socket)), socket_name_(offer.socket_name()), password_(offer.password()) {}

SegmentPool::~SegmentPool() {
  if (socket_.is_open() && wire::CheckNotForked().ok()) wire::HangUp(socket_);
}

std::shared_ptr<const wire::Shortcut> SegmentPool::OpenShortcut(uint64_t id) {
  std::shared_ptr<int> counted = shortcuts_;
  if (counted.use_count() > 1 + kMostShortcuts) return nullptr;
  auto socket = wire::ConnectOnHost(socket_name_);
  if (!socket.ok() || !wire::SendMessage(*socket, password_ + wire::BytesOfId(id))) return nullptr;
  return {new wire::Shortcut(*std::move(socket)),
          [counted = std::move(counted)](const wire::Shortcut* closed) { delete closed; }};
}

std::shared_ptr<SegmentPool::Rental> SegmentPool::Rent(uint64_t bytes) {
  std::unique_ptr<Rental> rental = TakeIdle(bytes);
  if (!rental) rental = NewRental(SizeClass(bytes));
  if (!rental) return nullptr;
  return {rental.release(), [weak = weak_from_this()](Rental* returned) {
            std::unique_ptr<Rental> owned(returned);
            // In a forked child the socket is the parent's.
            if (!wire::CheckNotForked().ok()) return;
            if (const auto pool = weak.lock()) pool->Return(std::move(owned));
          }};
}

std::unique_ptr<SegmentPool::Rental> SegmentPool::TakeIdle(uint64_t bytes) {
  MutexLock lock(mu_);
  // The newest is the likeliest to be in a cache.
  const auto fit = std::find_if(idle_.rbegin(), idle_.rend(), [&](const auto& rental) {
    return bytes <= rental->segment->size() && rental->segment->size() / 2 <= bytes;
  });
  if (fit == idle_.rend()) return nullptr;
  std::unique_ptr<Rental> rental = std::move(*fit);
  idle_.erase(std::next(fit).base());
  return rental;
}

std::unique_ptr<SegmentPool::Rental> SegmentPool::NewRental(uint64_t bytes) {
  ++rentals_;
  Trim();
  if (rentals_ <= kMostRentals) {
    auto segment = wire::Segment::Create(bytes);
    if (segment.ok() && Attach(**segment)) {
      const uint64_t id = (*segment)->id();
      auto rental = std::make_unique<Rental>(*std::move(segment), id);
      rental->pool = weak_from_this();
      rental->is_filled_here = !socket_.is_open();
      return rental;
    }
  }
  --rentals_;
  return nullptr;
}

bool SegmentPool::IsMostlyRented() {
  MutexLock lock(mu_);
  return rentals_ - std::ssize(idle_) > kMostRentals / 2;
}

void SegmentPool::Trim() {
  std::vector<std::unique_ptr<Rental>> unwanted;
  {
    MutexLock lock(mu_);
    const absl::Time too_old = MonotonicNow() - kLongestIdle;
    while (!idle_.empty() && (idle_.front()->idle_since < too_old ||
                              rentals_ - std::ssize(unwanted) > kMostRentals)) {
      unwanted.push_back(std::move(idle_.front()));
      idle_.erase(idle_.begin());
    }
  }
  for (auto& rental : unwanted) Discard(std::move(rental));
}

void SegmentPool::Return(std::unique_ptr<Rental> rental) {
  if (rental->is_spoiled) return Discard(std::move(rental));
  rental->idle_since = MonotonicNow();
  MutexLock lock(mu_);
  idle_.push_back(std::move(rental));
}

void SegmentPool::Discard(std::unique_ptr<Rental> rental) {
  Detach(rental->id);
  --rentals_;
}

bool SegmentPool::Attach(const wire::Segment& segment) {
  return Send(segment.id(), segment.file());
}

void SegmentPool::Detach(uint64_t id) { Send(id, Descriptor()); }

bool SegmentPool::Send(uint64_t id, const Descriptor& file) {
  if (!socket_.is_open() || wire::SendMessage(socket_, wire::BytesOfId(id), file)) return true;
  Break();
  return false;
}

void SegmentPool::Probe() {
  if (wire::ReceiveMessage(socket_)) Break();
}

}  // namespace gradpool::client
