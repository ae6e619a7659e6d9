// Who works on a model: their leases, their record and their pace.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/members.h"
#include "gradpool/results.h"

namespace gradpool {

// One worker's. The counts are as in WorkerInfo.
struct BadPushes {
  int64_t outlying = 0;
  int64_t overflowing = 0;
  std::string latest;  // In words.
  absl::Time latest_at = absl::InfinitePast();
  absl::Time logged_at = absl::InfinitePast();
};

// What a worker has reported of the gradients that it sums towards a target weight.
struct LocalSum {
  void Clear() {
    weight = 0;
    is_closed = false;
  }

  double weight = 0;       // For the step in progress.
  bool is_closed = false;  // The worker has been told to push it.
  absl::Time reported;
  // Of one of its batches, lately. Zero until that is known.
  absl::Duration batch_time;
  double batch_weight = 0;
};

struct Worker {
  bool holds_lease = false;
  bool pushed = false;        // Into the current step.
  int64_t waits = 0;          // Its calls that wait for a batch or a task. With any, it is idle.
  bool is_member = false;     // It has opened the model to train it, and not given that up.
  bool has_deserted = false;  // It gave that up while other members were there.
  absl::Time last_heard = absl::InfinitePast();
  absl::Time last_push = absl::InfinitePast();
  absl::Time last_idle = absl::InfinitePast();

  uint64_t connection = 0;  // The latest on which it has sent a heartbeat.
  // Its connection has closed. A push that was still under way must not take a lease after that.
  absl::Time gone_until = absl::InfinitePast();

  int64_t accepted = 0;
  int64_t stale = 0;
  int64_t stale_streak = 0;
  BadPushes bad_pushes;
  LocalSum sum;

  int64_t working_on = -1;  // The newest step that it has been told of,
  absl::Time started;       // and when.
  // From being told of a step to pushing for it, the last few times. Zero where there was none.
  std::array<absl::Duration, 3> paces = {};

  absl::Duration lateness;   // See WorkerInfo.
  int64_t timed_pushes = 0;  // Those that have gone into it.
};

// Not thread-safe. Leases end only in Expire, so call it before counting the holders.
class Roster {
 public:
  // Any sign of life renews a lease.
  void Hear(const std::string& name, absl::Time now) { Heard(name, now); }
  // These three require that the worker has been heard from.
  void GiveLease(const std::string& name) { SetLease(workers_.at(name), true); }
  void EndLease(const std::string& name) { SetLease(workers_.at(name), false); }
  BadPushes& BadPushesOf(const std::string& name) { return workers_.at(name).bad_pushes; }
  // No step waits for an idle worker. Require that the worker has been heard from.
  void BeginWait(const std::string& name);
  void EndWait(const std::string& name, int64_t step, absl::Time now);
  // The worker has opened the model, or has left it. Require that it has been heard from.
  void Enlist(const std::string& name);
  void Discharge(const std::string& name, absl::Duration lease, absl::Time now);
  const Worker* Find(const std::string& name) const;

  void Heartbeat(const std::string& name, uint64_t connection, absl::Time now);
  // Ends the lease at once, unless the worker has a newer connection. Returns whether it did.
  bool Disconnect(const std::string& name, uint64_t connection, absl::Time gone_until);

  // The worker has been told of `step`, and can begin on it.
  void Told(const std::string& name, int64_t step, absl::Time now);
  // Records the weight of a worker's sum, which has grown by a batch, and gives it a lease.
  const Worker& Reported(const std::string& name, double weight, absl::Time now);
  void CloseSum(const std::string& name) { workers_.at(name).sum.is_closed = true; }
  // Records a push that was accepted or stale, and gives the worker a lease.
  const Worker& Pushed(const std::string& name, int64_t local_step, bool accepted, absl::Time now);
  // Undoes the accepted push that the worker has made into the current step.
  void Retract(const std::string& name);

  // For a new primary, which numbers its connections anew. Every holder has a whole lease to find
  // it.
  void ForgetConnections(absl::Time now);
  void BeginStep();
  // After a load the step may go back.
  void ForgetProgress();

  // Ends the leases of those not heard from for `lease`, and of those who have kept a step waiting
  // for `max_idle` since `waiting_since`. Returns a time before which no other ends. It visits the
  // workers only a few times a step, however often it is called.
  absl::Time Expire(const Settings& settings, absl::Time waiting_since, absl::Time now);

  bool IsPresent(const std::string& name, absl::Duration lease, absl::Time now) const;
  // When it will be absent unless it is heard from, which may have come.
  absl::Time PresentUntil(const std::string& name, absl::Duration lease, absl::Time now) const;

  int64_t num_holders() const { return holders_; }
  int64_t num_busy_holders() const { return busy_holders_; }
  // The holders who are not idle, and have not pushed into the current step.
  int64_t num_missing() const { return missing_; }
  // Those who are idle, and have not pushed into the current step.
  int64_t num_idle() const { return idle_; }
  const std::map<std::string, Worker>& workers() const { return workers_; }
  std::vector<WorkerInfo> Info(absl::Time now) const;

  // Forgets all but the latest few of those who are gone, if there are many.
  void Prune(absl::Duration lease, absl::Time now);

  GP_MEMBERS(workers, holders, busy_holders, missing, idle, limits, next_expiry, prune_at,
             first_gradients)

 private:
  struct FirstGradient {
    int64_t step;
    absl::Time came;
    GP_MEMBERS(step, came)
  };

  // What the end of a lease depends on, besides its holder.
  struct Limits {
    absl::Duration lease, max_idle;
    absl::Time waiting_since;

    absl::Time EndOfLease(const Worker& worker) const;
    bool operator==(const Limits&) const = default;
    GP_MEMBERS(lease, max_idle, waiting_since)
  };

  Worker& Heard(const std::string& name, absl::Time now);
  // The only way in which these three fields change.
  void Set(Worker& worker, bool holds_lease, bool pushed, int64_t waits);
  void SetLease(Worker& worker, bool holds) { Set(worker, holds, worker.pushed, worker.waits); }
  // How long ago the first gradient for the step came, if that is known.
  std::optional<absl::Duration> Lateness(const Worker& worker, int64_t local_step,
                                         absl::Time now) const;

  std::map<std::string, Worker> workers_;
  int64_t holders_ = 0;
  int64_t busy_holders_ = 0;
  int64_t missing_ = 0;
  int64_t idle_ = 0;
  Limits limits_;                                  // As Expire last had them.
  absl::Time next_expiry_ = absl::InfinitePast();  // Under those, no lease ends before this.
  size_t prune_at_ = 0;
  std::deque<FirstGradient> first_gradients_;  // Of the latest steps, in their order.
};

}  // namespace gradpool
