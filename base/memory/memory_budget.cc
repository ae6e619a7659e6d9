#include "base/memory/memory_budget.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/status.h"
#include "base/text/text.h"

namespace gradpool {

Charge& Charge::operator=(Charge&& other) noexcept {
  if (this == &other) return *this;
  Release();
  budget_ = std::move(other.budget_);
  bytes_ = std::exchange(other.bytes_, 0);
  headroom_ = other.headroom_;
  kind_ = other.kind_;
  return *this;
}

void Charge::Release() {
  if (!budget_) return;
  {
    MutexLock lock(budget_->mu_);
    budget_->CountOf(kind_) -= bytes_;
    if (headroom_ > 0) budget_->headrooms_.erase(budget_->headrooms_.find(headroom_));
  }
  bytes_ = 0;
  std::exchange(budget_, nullptr)->ServeWaiters();
}

absl::Status Charge::Resize(uint64_t bytes, std::string_view what) {
  GP_CHECK(kind_ == Kind::kStored);
  {
    MutexLock lock(budget_->mu_);
    if (bytes > bytes_) GP_RETURN_IF_ERROR(budget_->CheckRoomToStore(bytes - bytes_, 0, what));
    budget_->stored_ += bytes - std::exchange(bytes_, bytes);
  }
  budget_->ServeWaiters();
  return absl::OkStatus();
}

void Charge::ForceResize(uint64_t bytes) {
  GP_CHECK(kind_ == Kind::kStored);
  if (bytes == bytes_) return;
  {
    MutexLock lock(budget_->mu_);
    budget_->stored_ += bytes - std::exchange(bytes_, bytes);
  }
  budget_->ServeWaiters();
}

absl::StatusOr<Charge> MemoryBudget::Store(uint64_t bytes, uint64_t headroom,
                                           std::string_view what) {
  Charge charge;
  {
    MutexLock lock(mu_);
    GP_RETURN_IF_ERROR(CheckRoomToStore(bytes, headroom, what));
    charge = NewCharge(bytes, Kind::kStored, headroom);
  }
  ServeWaiters();
  return charge;
}

absl::Status MemoryBudget::CheckRoom(uint64_t bytes, std::string_view what,
                                     uint64_t headroom) const {
  MutexLock lock(mu_);
  return CheckRoomToStore(bytes, headroom, what);
}

Charge MemoryBudget::StoreNothing() { return KeepRoom(0); }

Charge MemoryBudget::KeepRoom(uint64_t headroom) {
  MutexLock lock(mu_);
  return NewCharge(0, Kind::kStored, headroom);
}

std::optional<Charge> MemoryBudget::TryLend(uint64_t bytes) {
  MutexLock lock(mu_);
  if (!HasRoomToStore(lent_ + bytes, Headroom())) return std::nullopt;
  return NewCharge(bytes, Kind::kLent);
}

absl::StatusOr<Charge> MemoryBudget::TryReserve(uint64_t bytes, std::string_view what) {
  MutexLock lock(mu_);
  if (bytes > 0 && (!waiters_.empty() || !HasRoomInFlight(bytes))) {
    return Exhausted(what, FormatBytes(bytes));
  }
  return NewCharge(bytes, Kind::kInFlight);
}

absl::Status MemoryBudget::CheckCouldReserve(uint64_t bytes) const {
  MutexLock lock(mu_);
  return bytes <= Unstored() ? absl::OkStatus() : Exhausted("this call", FormatBytes(bytes));
}

MemoryBudget::Ticket MemoryBudget::Reserve(uint64_t bytes, Granted granted, bool is_on_slow_link) {
  Ticket ticket = 0;
  {
    MutexLock lock(mu_);
    ticket = ++last_ticket_;
    waiters_.push_back({ticket, bytes, std::move(granted), is_on_slow_link});
  }
  ServeWaiters();
  return ticket;
}

bool MemoryBudget::HoldsUpAFastCall() const {
  MutexLock lock(mu_);
  return !std::ranges::all_of(waiters_, &Waiter::is_on_slow_link);
}

bool MemoryBudget::Cancel(Ticket ticket) {
  std::list<Waiter> cancelled;
  {
    MutexLock lock(mu_);
    const auto waiter = std::ranges::find(waiters_, ticket, &Waiter::ticket);
    if (waiter == waiters_.end()) return false;
    cancelled.splice(cancelled.end(), waiters_, waiter);
  }
  ServeWaiters();
  return true;
}

Charge MemoryBudget::Hold(uint64_t bytes) {
  MutexLock lock(mu_);
  return NewCharge(bytes, Kind::kInFlight);
}

MemoryBudget::Usage MemoryBudget::usage() const {
  MutexLock lock(mu_);
  return {limit_, stored_, in_flight_, waiters_.size()};
}

uint64_t& MemoryBudget::CountOf(Kind kind) {
  if (kind == Kind::kLent) return lent_;
  return kind == Kind::kStored ? stored_ : in_flight_;
}

Charge MemoryBudget::NewCharge(uint64_t bytes, Kind kind, uint64_t headroom) {
  if (headroom > 0) headrooms_.insert(headroom);
  CountOf(kind) += bytes;
  Charge charge;
  charge.budget_ = shared_from_this();
  charge.bytes_ = bytes;
  charge.headroom_ = headroom;
  charge.kind_ = kind;
  return charge;
}

uint64_t MemoryBudget::Headroom() const { return headrooms_.empty() ? 0 : *headrooms_.rbegin(); }

bool MemoryBudget::HasRoomToStore(uint64_t bytes, uint64_t headroom) const {
  return bytes <= Unstored() && headroom <= Unstored() - bytes;
}

uint64_t MemoryBudget::Unstored() const { return limit_ - std::min(limit_, stored_); }

bool MemoryBudget::HasRoomInFlight(uint64_t bytes) const {
  return bytes <= Unstored() && in_flight_ <= Unstored() - bytes;
}

absl::Status MemoryBudget::CheckRoomToStore(uint64_t bytes, uint64_t headroom,
                                            std::string_view what) const {
  headroom = std::max(headroom, Headroom());
  if (HasRoomToStore(bytes, headroom)) return absl::OkStatus();
  std::string need = FormatBytes(bytes);
  if (headroom > 0) need += ", with " + FormatBytes(headroom) + " left over for a push";
  return Exhausted(what, need);
}

absl::Status MemoryBudget::Exhausted(std::string_view what, std::string_view need) const {
  return Failure(absl::StatusCode::kResourceExhausted,
                 "%s needs %s, but the server's memory limit (--max-memory) is %s, of which %s is "
                 "stored state and %s is in flight",
                 std::string(what), std::string(need), FormatBytes(limit_), FormatBytes(stored_),
                 FormatBytes(in_flight_));
}

void MemoryBudget::ServeWaiters() {
  std::vector<std::pair<Granted, absl::StatusOr<Charge>>> answers;
  {
    MutexLock lock(mu_);
    bool at_head = true;
    for (auto waiter = waiters_.begin(); waiter != waiters_.end();) {
      if (waiter->bytes > Unstored()) {
        answers.emplace_back(std::move(waiter->granted),
                             Exhausted("this call", FormatBytes(waiter->bytes)));
      } else if (at_head && HasRoomInFlight(waiter->bytes)) {
        answers.emplace_back(std::move(waiter->granted), NewCharge(waiter->bytes, Kind::kInFlight));
      } else {
        at_head = false;
        ++waiter;
        continue;
      }
      waiter = waiters_.erase(waiter);
    }
  }
  for (auto& [granted, answer] : answers) granted(std::move(answer));
}

}  // namespace gradpool
