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
#include "model/engine/engine.h"
#include "model/health/norm_watch.h"
#include "model/health/peer_watch.h"
#include "model/health/twins.h"
#include "model/ledger/ledger.h"
#include "model/observer.h"
#include "model/workers/bulletin.h"
#include "model/workers/claims.h"
#include "model/workers/pace.h"
#include "model/workers/quorum.h"
#include "model/workers/roster.h"

namespace gradpool {

struct PushRequest {
  CallId call;
  Stamp stamp;
  Bundle bundle;
  Bulletin::Riders riders;
  BatchRequests batches;
  uint64_t digest = 0;  // Of the gradients, or 0.
  Bookmark since;       // For a Step's news.
  Charge reservation;
  bool is_preview = false;           // The gradients are outlines.
  absl::Status refusal;              // Another shard's, of its part.
  PushSize elsewhere;                // Of the other shards' parts.
  std::optional<uint64_t> revision;  // Of the result that it was computed from.
};

struct PushVerdict {
  bool accepted = false;
  int64_t step = 0;       // The global step once the push had been dealt with.
  int64_t next_step = 0;  // The step whose variables its sender should go on with.
  uint64_t incarnation = 0;
  int64_t stale_streak = 0;
  std::string warning;
  BatchGrants batches;  // As of the answer, and not remembered.
};

struct StepReply {
  PushVerdict verdict;
  Reading reading;
};

// As the wire's TakeBatchesRequest and TakeBatchesResponse.
struct BatchesRequest {
  std::string worker;
  std::string data;
  BatchRequest batches;
  std::optional<Bookmark> unpushed;
  bool wait = true;
};

struct TakenBatches {
  BatchOutcome outcome;
  BatchGrant grant;
  Bookmark job;
};

struct TaskRequest {
  std::string worker;
  std::string key;
  Bookmark since;
};

struct EditRequest {
  VariableEdit variables;
  std::vector<std::string> names;  // Of the variables, of which this shard may lack some.
  Extras extras;
  std::optional<Bookmark> only_at;
  Charge reservation;
  std::string worker;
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
                                                             const Runtime& runtime);
  // For a new engine, which nothing else will drive.
  static std::shared_ptr<HostedModel> Drive(std::shared_ptr<Engine> engine, const Runtime& runtime,
                                            const Sharding& sharding);

  // Call Reopen when workers can reach it. Those who held a lease then have one period to push.
  static absl::StatusOr<std::shared_ptr<HostedModel>> Restore(SavedModel saved,
                                                              uint64_t incarnation,
                                                              const Runtime& runtime,
                                                              const Sharding& sharding = {});
  // Also undoes Close.
  void Reopen();
  // The last completed step, also after Close. False, with no callback, after Abandon.
  bool Freeze(Engine::OnFrozen done);

  // Training. For a preview, no value means that the elements are needed to decide.
  absl::StatusOr<std::optional<PushVerdict>> Push(PushRequest push);
  absl::StatusOr<std::optional<WaitId>> Step(PushRequest push, Callback<StepReply> done);
  // `worker` may be empty.
  WaitId Pull(const std::string& worker, int64_t min_step, Callback<Reading> done,
              const CallId& call = {}, const Bookmark& since = {});
  // Returns whether `only_at` allowed it.
  absl::StatusOr<bool> Edit(const CallId& call, EditRequest edit);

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
  // The same, after what a waiting TakeBatches or BeginTask waits for.
  std::string ExplainIdler(WaitId wait);

  // Membership. A worker's later connections have higher numbers. Heartbeat returns the lease.
  absl::Duration Heartbeat(const std::string& worker, uint64_t connection);
  // For a worker, whose name may be empty, that opens the model with a definition. Returns warnings
  // of how that differs. With `update`, other starting hyperparameters replace the model's.
  absl::StatusOr<std::vector<std::string>> Join(const std::string& worker, const ModelSpec& wanted,
                                                bool update);
  void Disconnect(const std::string& worker, uint64_t connection);
  absl::Status Leave(const CallId& call, const std::string& worker);
  absl::StatusOr<bool> Claim(const CallId& call, const std::string& key);
  absl::StatusOr<PartClaim> ClaimPart(const CallId& call, const std::string& worker,
                                      const PartRequest& request);

  // These two may be repeated. While one waits, its worker is idle.
  WaitId TakeBatches(BatchesRequest request, Callback<TakenBatches> done);
  WaitId BeginTask(TaskRequest request, bool wait, Callback<TaskClaim> done);
  absl::Status EndTask(const CallId& call, const TaskRequest& request, bool is_finished);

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
  // The tasks that `worker` is doing count as finished in it.
  void State(Callback<Charged<ModelState>> done, Charge room = {}, const CallId& call = {},
             const std::string& worker = "");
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
  // The identity that it was created with, which no restore changes.
  uint64_t origin() const { return origin_; }
  bool HasLease(const std::string& worker) const;
  int64_t step() const {
    MutexLock lock(mu_);
    return published_;
  }
  uint64_t incarnation() const { return core_.state().incarnation; }
  const NamedTensors& variables() const { return spec_->variables; }  // Outlines of the whole.
  // With today's settings and hyperparameters, and outlines for variables.
  ModelSpec spec() const;
  // Without the name.
  ModelInfo Info();
  void SetObserver(std::shared_ptr<ModelObserver> observer);
  // `log` hears of bad pushes and of divergence, with no lock held.
  void SetLog(std::function<void(const std::string&)> log);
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
    std::function<void(absl::StatusOr<Store*>, News, BatchGrants)> answer;
    CallId call;  // A Step's verdict is pinned while it waits.
    Bookmark since;
    BatchRequests batches;
  };

  // A call that waits for a batch or a task.
  struct Idler {
    std::string worker;
    std::string what;
    std::function<bool(absl::Time now)> settle;  // Answers it, if it can. Runs under the mutex.
  };

  HostedModel(std::shared_ptr<Engine> engine, const Runtime& runtime, const Sharding& sharding);

  // The checks that need no lock.
  Core::Offer Examine(PushRequest& push) const;
  absl::StatusOr<std::optional<PushVerdict>> Decide(PushRequest& push, Core::Offer& offer,
                                                    absl::Time now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::StatusOr<std::optional<PushVerdict>> Admit(PushRequest& push, Core::Offer& offer,
                                                   absl::Time now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status CheckTurn(const std::string& worker, int64_t local_step) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Takes from a push the buffers and extras that would undo an edit, and returns those buffers.
  std::vector<std::string> LeaveOutEdited(PushRequest& push, Bundle& bundle) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Refuses a push that would overflow, and notes whose it was.
  absl::Status CheckSize(const Bundle& bundle, absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // For a push that counts.
  void HearSize(const Bundle& bundle) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // For the step that is ending.
  void JudgeSizes(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Blame(BadPushes& record, std::string what, absl::Time now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void LogAtMostEveryMinute(const std::string& text, absl::Time& last, absl::Time now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  std::string DescribeDivergence() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void AddHealth(ModelInfo& info, absl::Time now) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Ends leases, answers idlers, flushes if that is due, and sets the alarm. Every change is
  // followed by this.
  void Advance(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Publish(int64_t step) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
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

  Bookmark bookmark() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool WasUndone(const Bookmark& weights) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool AreOthersTraining(const std::string& worker, absl::Time now) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  BatchGrant Deal(const std::string& worker, const std::string& data, const BatchRequest& request,
                  bool is_out, absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  BatchGrants DealAfterPush(const std::string& worker, const BatchRequests& requests,
                            absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // No value means that the call must wait.
  absl::StatusOr<std::optional<TakenBatches>> TryBatches(const BatchesRequest& request,
                                                         absl::Time now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Frees the batches of those who are gone or have stopped. Returns when the next may be.
  absl::Time ExpireReaders(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Whether the step lacks the push of a worker that was told it would wait.
  bool AwaitsATail() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Repeats `attempt(now)`, which returns a StatusOr<optional<T>>, until it gives an answer.
  template <typename T, typename Attempt>
  WaitId AwaitIdly(const std::string& worker, std::string what, Callback<T> done, Attempt attempt);
  void WakeIdlers(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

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
  uint64_t origin_;  // Constant once others can see the model.
  const Runtime runtime_;
  const std::function<void(const Decision&)> announce_;

  mutable Mutex mu_;  // Before the core's.
  absl::Status closed_ ABSL_GUARDED_BY(mu_);
  bool is_gone_ ABSL_GUARDED_BY(mu_) = false;
  Settings settings_ ABSL_GUARDED_BY(mu_);
  HyperparametersByGroup starting_hyperparameters_ ABSL_GUARDED_BY(mu_);  // Empty if not known.
  Bulletin bulletin_ ABSL_GUARDED_BY(mu_);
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
  Ledger ledger_ ABSL_GUARDED_BY(mu_);
  std::set<std::string> awaited_ ABSL_GUARDED_BY(mu_);  // Their passes ended on unpushed batches.
  Twins twins_ ABSL_GUARDED_BY(mu_);
  NormWatch norms_ ABSL_GUARDED_BY(mu_);
  PeerWatch peers_norms_ ABSL_GUARDED_BY(mu_){100};
  PeerWatch peers_weights_ ABSL_GUARDED_BY(mu_){10'000};  // Workers' shares of data differ widely.
  std::function<void(const std::string&)> log_ ABSL_GUARDED_BY(mu_);
  absl::Time divergence_logged_at_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  std::map<WaitId, Waiter> waiters_ ABSL_GUARDED_BY(mu_);
  std::map<WaitId, Idler> idlers_ ABSL_GUARDED_BY(mu_);
  WaitId last_wait_ ABSL_GUARDED_BY(mu_) = 0;
  Alarm alarm_ ABSL_GUARDED_BY(mu_);
  int64_t accepted_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t stale_ ABSL_GUARDED_BY(mu_) = 0;

  ReplyCache<absl::StatusOr<PushVerdict>> verdicts_ ABSL_GUARDED_BY(mu_);
  ReplyCache<absl::StatusOr<int64_t>> assignments_ ABSL_GUARDED_BY(mu_);
  ReplyCache<absl::StatusOr<bool>> claimed_ ABSL_GUARDED_BY(mu_);
  ReplyCache<absl::StatusOr<bool>> edits_ ABSL_GUARDED_BY(mu_);
  ReplyCache<absl::StatusOr<PartClaim>> parts_ ABSL_GUARDED_BY(mu_);
  ReplyCache<absl::Status> changes_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool
