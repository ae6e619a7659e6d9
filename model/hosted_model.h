// A model as a server keeps it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "accumulator/conditional_accumulator.h"
#include "accumulator/reply_cache.h"
#include "base/runtime.h"
#include "model/claims.h"
#include "model/engine.h"
#include "model/observer.h"
#include "model/pace.h"
#include "model/quorum.h"
#include "model/roster.h"

namespace gradpool {

struct PushRequest {
  CallId call;
  Stamp stamp;
  Bundle bundle;
  HyperparametersByGroup hyperparameters;
  Charge reservation;
  bool is_preview = false;  // The gradients are outlines.
  absl::Status refusal;     // Another shard's, of its part.
};

struct PushVerdict {
  bool accepted = false;
  int64_t step = 0;       // The global step once the push had been dealt with.
  int64_t next_step = 0;  // The step whose variables its sender should go on with.
  uint64_t incarnation = 0;
  int64_t stale_streak = 0;
};

struct StepReply {
  PushVerdict verdict;
  Reading reading;
};

// A conditional accumulator over bundles, whose taker is the optimizer.
//
// Thread-safe. Who counts, and when a step ends, is decided under the mutex; the Engine then does
// the arithmetic and answers the readers on the strand, in the same order. No method waits. A
// callback runs once, with no lock held and perhaps inside the call, unless its wait is cancelled.
// A call that fails changes nothing.
//
// In a cluster this is shard 0's. Its tensors are that shard's pieces, and it announces each
// decision, under the CallId by which the other shards know their parts of the call.
class HostedModel : public std::enable_shared_from_this<HostedModel> {
 public:
  template <typename T>
  using Callback = std::function<void(absl::StatusOr<T>)>;

  // For a lone server. Validates the spec, and takes over its variables.
  static absl::StatusOr<std::shared_ptr<HostedModel>> Create(ModelSpec spec, uint64_t incarnation,
                                                             Runtime runtime);
  // For a new engine, which nothing else will drive.
  static std::shared_ptr<HostedModel> Drive(std::shared_ptr<Engine> engine, Runtime runtime,
                                            const Sharding& sharding);

  // Call Reopen when workers can reach it. Those who held a lease then have one period to push.
  static absl::StatusOr<std::shared_ptr<HostedModel>> Restore(SavedModel saved,
                                                              uint64_t incarnation, Runtime runtime,
                                                              const Sharding& sharding = {});
  void Reopen();
  // The last completed step, also after Close. False, with no callback, after Abandon.
  bool Freeze(Engine::OnFrozen done);

  // Training. For a preview, no value means that the elements are needed to decide.
  absl::StatusOr<std::optional<PushVerdict>> Push(PushRequest push);
  absl::StatusOr<std::optional<WaitId>> Step(PushRequest push, Callback<StepReply> done);
  // `worker` may be empty.
  WaitId Pull(const std::string& worker, int64_t min_step, Callback<Reading> done,
              const CallId& call = {});

  // For a model with no optimizer. The gradient must not be modified. `step`, if given, is the one
  // that the caller means to end, and `taken_under` its incarnation. Assign returns the new step.
  WaitId TakeGradient(Callback<TakenGradient> done, const CallId& call = {});
  absl::StatusOr<int64_t> Assign(const CallId& call, std::optional<int64_t> step,
                                 NamedTensors values, Charge reservation = {},
                                 uint64_t taken_under = 0);

  // Whether the call was still waiting. A push stays counted.
  bool Cancel(WaitId wait);
  // What the current step lacks.
  std::string Explain();

  // Membership. A worker's later connections have higher numbers. Heartbeat returns the lease.
  absl::Duration Heartbeat(const std::string& worker, uint64_t connection);
  void Disconnect(const std::string& worker, uint64_t connection);
  absl::Status Leave(const CallId& call, const std::string& worker);
  absl::StatusOr<bool> Claim(const CallId& call, const std::string& key);
  absl::StatusOr<PartClaim> ClaimPart(const CallId& call, const std::string& worker,
                                      const PartRequest& request);

  absl::Status SetHyperparameters(const CallId& call, const HyperparametersByGroup& changes);
  absl::Status Reconfigure(const CallId& call, const Settings& values,
                           const std::vector<std::string>& names);

  // Tables and state. `checks` tells beforehand whether outlines would be refused.
  const Parameters& checks() const { return engine_->checks(); }
  void Lookup(const CallId& call, const std::string& worker, NamedTensors ids, bool create,
              Callback<LookupResult> done);
  void ImportRows(const CallId& call, std::string table, TableRows rows,
                  std::function<void(absl::Status)> done, Charge room = {});
  // The memory that a copy of these rows, or with none of the state, would take at present.
  void SizeOfCopy(std::optional<Parameters::Export> rows, Callback<uint64_t> done);
  // `room` is what the caller has reserved for the copy.
  void ExportRows(Parameters::Export rows, Callback<Charged<TableRows>> done, Charge room = {},
                  const CallId& call = {});
  void State(Callback<Charged<ModelState>> done, Charge room = {}, const CallId& call = {});
  // Drops the step in progress, and ends the Steps that wait for it as not accepted. `refusal` is
  // as in PushRequest.
  absl::Status Load(const CallId& call, ModelState state, uint64_t new_incarnation,
                    const absl::Status& refusal = {});

  // Fails the waiting calls, and all later ones, with `reason`.
  void Close(const absl::Status& reason);
  // As Close, for a model that will not be saved either. It waits for no other shard any more.
  void Abandon(const absl::Status& reason);

  // Its first incarnation, by which the other shards know it.
  uint64_t identity() const { return identity_; }
  uint64_t incarnation() const { return core_.state().incarnation; }
  const NamedTensors& variables() const { return spec_->variables; }  // Outlines of the whole.
  // With today's settings and hyperparameters, and outlines for variables.
  ModelSpec spec() const;
  // Without the name.
  ModelInfo Info();
  void SetObserver(std::shared_ptr<ModelObserver> observer);
  // While so many workers are present, others cannot push or take parts.
  void LimitWorkers(int64_t most);

 private:
  using Core = Engine::Core;

  // A parked call.
  struct Waiter {
    enum class For { kStep, kStepOrNewIncarnation, kGradient };
    For what;
    int64_t min_step;
    std::string worker;
    Engine::Task answer;
    CallId call;  // A Step's verdict is pinned while it waits.
  };

  HostedModel(std::shared_ptr<Engine> engine, Runtime runtime, const Sharding& sharding);

  absl::StatusOr<std::optional<PushVerdict>> Decide(PushRequest& push, Core::Offer& offer,
                                                    absl::Time now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::StatusOr<std::optional<PushVerdict>> Admit(PushRequest& push, Core::Offer& offer,
                                                   absl::Time now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status CheckTurn(const std::string& worker, int64_t local_step) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Ends leases, flushes if that is due, and sets the alarm. Every change is followed by this.
  void Advance(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Flush(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void BeginRound(int64_t step, absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool AwaitsAssign() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return round_.step > published_; }
  std::string ExplainLocked(absl::Time now) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status CheckRoomFor(const std::string& worker, absl::Time now) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Hear(const std::string& worker, absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void ExpireRestoredLeases(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  ModelSpec SpecLocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Announce(const Decision& decision) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (announce_) announce_(decision);
  }

  WaitId Park(Waiter waiter, absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool IsReady(const Waiter& waiter) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Answer(Waiter waiter, absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void AnswerThoseReady(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Runs `task` on the strand, with the store or with the reason why the model is closed.
  void Serve(const CallId& call, Engine::Task task, size_t bytes = 0)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::shared_ptr<Engine> engine_;
  const std::shared_ptr<const ModelSpec> spec_;  // As it was created.
  Strand& strand_;
  Core& core_;
  const uint64_t identity_;
  const Runtime runtime_;
  const std::function<void(const Decision&)> announce_;

  mutable Mutex mu_;  // Before the core's.
  absl::Status closed_ ABSL_GUARDED_BY(mu_);
  bool is_gone_ ABSL_GUARDED_BY(mu_) = false;
  Settings settings_ ABSL_GUARDED_BY(mu_);
  HyperparametersByGroup hyperparameters_ ABSL_GUARDED_BY(mu_);
  bool hyperparameters_rode_ ABSL_GUARDED_BY(mu_) = false;  // With a push of this round.
  Round round_ ABSL_GUARDED_BY(mu_);
  // The step that a task queued now would find in the store. It is one behind the round's from a
  // flush until the caller's Assign.
  int64_t published_ ABSL_GUARDED_BY(mu_) = 0;
  Roster roster_ ABSL_GUARDED_BY(mu_);
  int64_t max_workers_ ABSL_GUARDED_BY(mu_) = INT64_MAX;
  std::set<std::string> restored_holders_ ABSL_GUARDED_BY(mu_);  // Those yet to push.
  absl::Time restored_leases_end_ ABSL_GUARDED_BY(mu_);
  Pace pace_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<ModelObserver> observer_ ABSL_GUARDED_BY(mu_);  // Mostly null.
  Claims claims_ ABSL_GUARDED_BY(mu_);
  std::map<WaitId, Waiter> waiters_ ABSL_GUARDED_BY(mu_);
  WaitId last_wait_ ABSL_GUARDED_BY(mu_) = 0;
  Alarm alarm_ ABSL_GUARDED_BY(mu_);
  int64_t accepted_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t stale_ ABSL_GUARDED_BY(mu_) = 0;

  ReplyCache<absl::StatusOr<PushVerdict>> verdicts_ ABSL_GUARDED_BY(mu_);
  ReplyCache<absl::StatusOr<int64_t>> assignments_ ABSL_GUARDED_BY(mu_);
  ReplyCache<absl::StatusOr<bool>> claimed_ ABSL_GUARDED_BY(mu_);
  ReplyCache<absl::StatusOr<PartClaim>> parts_ ABSL_GUARDED_BY(mu_);
  ReplyCache<absl::Status> changes_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool
