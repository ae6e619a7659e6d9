#include "model/workers/roster.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace gradpool {
namespace {

// Enough to name who is missing from a step.
constexpr size_t kDepartedKept = 64;
constexpr size_t kFirstGradientsKept = 128;
// The newest push has one part in so many of a worker's lateness.
constexpr int64_t kPushesInLateness = 8;

bool IsActive(const Worker& worker, absl::Duration lease, absl::Time now) {
  return now < worker.last_heard + lease && now >= worker.gone_until;
}

}  // namespace

absl::Time Roster::Limits::EndOfLease(const Worker& worker) const {
  const absl::Time silent = worker.last_heard + lease;
  if (worker.pushed || worker.waits > 0) return silent;
  return std::min(silent, std::max({waiting_since, worker.last_push, worker.last_idle}) + max_idle);
}

void Roster::Set(Worker& worker, bool holds_lease, bool pushed, int64_t waits) {
  const auto count = [&](int64_t change) {
    const bool is_busy_holder = worker.holds_lease && worker.waits == 0;
    if (worker.holds_lease) holders_ += change;
    if (is_busy_holder) busy_holders_ += change;
    if (is_busy_holder && !worker.pushed) missing_ += change;
    if (worker.waits > 0 && !worker.pushed) idle_ += change;
  };
  count(-1);
  worker.holds_lease = holds_lease;
  worker.pushed = pushed;
  worker.waits = waits;
  count(1);
  if (holds_lease) next_expiry_ = std::min(next_expiry_, limits_.EndOfLease(worker));
}

void Roster::BeginWait(const std::string& name) {
  Worker& worker = workers_.at(name);
  Set(worker, worker.holds_lease, worker.pushed, worker.waits + 1);
}

void Roster::EndWait(const std::string& name, int64_t step, absl::Time now) {
  Worker& worker = workers_.at(name);
  worker.last_idle = worker.started = worker.sum.reported = now;
  worker.working_on = step;
  Set(worker, worker.holds_lease, worker.pushed, worker.waits - 1);
}

void Roster::Enlist(const std::string& name) {
  Worker& worker = workers_.at(name);
  worker.is_member = true;
  worker.has_deserted = false;
}

void Roster::Discharge(const std::string& name, absl::Duration lease, absl::Time now) {
  Worker& worker = workers_.at(name);
  if (!std::exchange(worker.is_member, false)) return;
  // One that came and went alone has only set the model up.
  worker.has_deserted = std::ranges::any_of(workers_, [&](const auto& entry) {
    return entry.second.is_member && IsActive(entry.second, lease, now);
  });
}

Worker& Roster::Heard(const std::string& name, absl::Time now) {
  Worker& worker = workers_[name];
  worker.last_heard = now;
  return worker;
}

const Worker* Roster::Find(const std::string& name) const {
  const auto found = workers_.find(name);
  return found == workers_.end() ? nullptr : &found->second;
}

void Roster::Heartbeat(const std::string& name, uint64_t connection, absl::Time now) {
  Worker& worker = Heard(name, now);
  if (connection < worker.connection) return;
  worker.connection = connection;
  worker.gone_until = absl::InfinitePast();
}

bool Roster::Disconnect(const std::string& name, uint64_t connection, absl::Time gone_until) {
  const auto found = workers_.find(name);
  if (found == workers_.end() || found->second.connection != connection) return false;
  SetLease(found->second, false);
  found->second.gone_until = gone_until;
  return true;
}

void Roster::Told(const std::string& name, int64_t step, absl::Time now) {
  const auto found = workers_.find(name);
  if (found == workers_.end() || step <= found->second.working_on) return;
  found->second.working_on = step;
  found->second.started = now;
}

const Worker& Roster::Reported(const std::string& name, double weight, absl::Time now) {
  Worker& worker = Heard(name, now);
  SetLease(worker, now >= worker.gone_until);
  LocalSum& sum = worker.sum;
  if (weight <= sum.weight) return worker;  // It is a retry.
  if (sum.weight > 0 || worker.working_on >= 0) {
    const absl::Duration took = now - (sum.weight > 0 ? sum.reported : worker.started);
    sum.batch_time = sum.batch_time == absl::ZeroDuration() ? took : (sum.batch_time + took) / 2;
  }
  sum.batch_weight = weight - std::exchange(sum.weight, weight);
  sum.reported = now;
  return worker;
}

const Worker& Roster::Pushed(const std::string& name, int64_t local_step, bool accepted,
                             absl::Time now) {
  Worker& worker = Heard(name, now);
  if (local_step == worker.working_on && worker.last_push <= worker.started) {
    std::shift_right(worker.paces.begin(), worker.paces.end(), 1);
    worker.paces.front() = now - worker.started;
  }
  if (accepted && (first_gradients_.empty() || local_step > first_gradients_.back().step)) {
    first_gradients_.push_back({local_step, now});
    if (first_gradients_.size() > kFirstGradientsKept) first_gradients_.pop_front();
  }
  if (const std::optional<absl::Duration> late = Lateness(worker, local_step, now)) {
    worker.lateness +=
        (*late - worker.lateness) / std::min(++worker.timed_pushes, kPushesInLateness);
  }
  worker.last_push = now;
  worker.sum.Clear();
  Set(worker, now >= worker.gone_until, worker.pushed || accepted, worker.waits);
  ++(accepted ? worker.accepted : worker.stale);
  worker.stale_streak = accepted ? 0 : worker.stale_streak + 1;
  return worker;
}

void Roster::Retract(const std::string& name) {
  Worker& worker = workers_.at(name);
  --worker.accepted;
  Set(worker, worker.holds_lease, /*pushed=*/false, worker.waits);
}

void Roster::ForgetConnections(absl::Time now) {
  for (auto& [name, worker] : workers_) {
    worker.connection = 0;
    if (worker.holds_lease) worker.last_heard = now;
  }
}

std::optional<absl::Duration> Roster::Lateness(const Worker& worker, int64_t local_step,
                                               absl::Time now) const {
  const auto first =
      std::ranges::lower_bound(first_gradients_, local_step, {}, &FirstGradient::step);
  if (first == first_gradients_.end()) return std::nullopt;
  if (first->step == local_step) return now - first->came;
  if (first != first_gradients_.begin() || first_gradients_.size() < kFirstGradientsKept) {
    return std::nullopt;
  }
  // The step is long forgotten. Its first gradient came about when this worker was told of it.
  return now - (local_step == worker.working_on ? worker.started : first->came);
}

void Roster::BeginStep() {
  for (auto& [name, worker] : workers_) {
    Set(worker, worker.holds_lease, false, worker.waits);
    worker.sum.Clear();
  }
  next_expiry_ = absl::InfinitePast();
}

void Roster::ForgetProgress() {
  for (auto& [name, worker] : workers_) worker.working_on = -1;
  first_gradients_.clear();
}

absl::Time Roster::Expire(const Settings& settings, absl::Time waiting_since, absl::Time now) {
  const Limits limits = {settings.lease, settings.max_idle, waiting_since};
  // Hearing from a holder, or a push, only puts the end of its lease off.
  if (limits == limits_ && now < next_expiry_) return next_expiry_;
  limits_ = limits;
  next_expiry_ = absl::InfiniteFuture();
  for (auto& [name, worker] : workers_) {
    if (!worker.holds_lease) continue;
    const absl::Time ends = limits.EndOfLease(worker);
    if (ends <= now) {
      SetLease(worker, false);
    } else {
      next_expiry_ = std::min(next_expiry_, ends);
    }
  }
  return next_expiry_;
}

bool Roster::IsPresent(const std::string& name, absl::Duration lease, absl::Time now) const {
  const Worker* worker = Find(name);
  return worker != nullptr && IsActive(*worker, lease, now);
}

absl::Time Roster::PresentUntil(const std::string& name, absl::Duration lease,
                                absl::Time now) const {
  return IsPresent(name, lease, now) ? Find(name)->last_heard + lease : now;
}

std::vector<WorkerInfo> Roster::Info(absl::Time now) const {
  std::vector<WorkerInfo> info;
  for (const auto& [name, worker] : workers_) {
    const BadPushes& bad = worker.bad_pushes;
    if (!worker.holds_lease && worker.accepted + worker.stale + bad.overflowing == 0) continue;
    info.push_back({name, worker.holds_lease, worker.pushed, worker.accepted, worker.stale,
                    now - worker.last_heard, worker.lateness, bad.outlying, bad.overflowing});
  }
  return info;
}

void Roster::Prune(absl::Duration lease, absl::Time now) {
  if (workers_.size() < prune_at_) return;
  std::multimap<absl::Time, decltype(workers_)::iterator, std::greater<>> departed;
  for (auto entry = workers_.begin(); entry != workers_.end(); ++entry) {
    const Worker& worker = entry->second;
    if (worker.holds_lease || worker.pushed || worker.waits > 0) continue;
    if (IsActive(worker, lease, now)) continue;
    departed.emplace(worker.last_heard, entry);
  }
  size_t seen = 0;
  for (const auto& [heard, entry] : departed) {
    if (++seen > kDepartedKept) workers_.erase(entry);
  }
  prune_at_ = workers_.size() + std::max(kDepartedKept, workers_.size() / 2);
}

}  // namespace gradpool
