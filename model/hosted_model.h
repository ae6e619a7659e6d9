// A model as a daemon keeps it.
#pragma once

#include <any>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/runtime.h"
#include "model/engine/engine.h"
#include "model/log/coordinator.h"

namespace gradpool {

// A model's log, with the Coordinator that decides its records and the Engine that carries out
// their orders. Every shard has one. Shard 0's is given the calls, and the engines of the others
// are given its orders.
//
// Thread-safe, and no method waits. Under the mutex, a record is numbered and decided and its
// orders are queued. The arithmetic then runs on the engine's strand, in the same sequence.
class HostedModel {
 public:
  // What ties it to its daemon. The functions and the observer may be null.
  struct Ties {
    Sharding sharding;
    // Hears each record before any of its orders is carried out. It runs under the mutex.
    std::function<void(const Record&)> on_record;
    // Hears of bad pushes and of divergence, with no lock held.
    std::function<void(const std::string&)> on_warning;
    std::shared_ptr<ModelObserver> observer;
    int64_t max_workers = INT64_MAX;
    // For a daemon that may have a standby. It is given each record, with a part or null for each
    // order, and sees to the engine itself: the model then only decides. It runs under the mutex.
    std::function<void(std::shared_ptr<Engine>, Record, std::vector<std::shared_ptr<Part>>)> defer;
  };

  // The spec is valid, and `pieces` have passed Engine::CheckPieces. `identity` is its first
  // incarnation, by which the other shards know it.
  static std::shared_ptr<HostedModel> Create(const ModelSpec& spec, NamedTensors pieces,
                                             uint64_t identity, const Runtime& runtime, Ties ties);
  // Reads the tables, and so may take long. Call Reopen when workers can reach it.
  static absl::StatusOr<std::shared_ptr<HostedModel>> Restore(SavedModel saved, uint64_t identity,
                                                              const Runtime& runtime, Ties ties);
  // Goes on after a failover, from what was confirmed. Only shard 0 has a coordinator. The model's
  // time goes on from its last record, whatever this daemon's clock says.
  static std::shared_ptr<HostedModel> TakeOver(std::shared_ptr<Engine> engine,
                                               std::optional<Coordinator> coordinator,
                                               uint64_t identity, Clock& clock, Ties ties);

  // Appends a call to the log. `part` is this shard's, with the findings of all, and is null if the
  // call has no tensors. Returns what Cancel and Explain take, or 0 if the call did not wait.
  //
  // `done` runs once, with no lock held. For a call that is served, that is on the strand just
  // before `part->serve`, which is then told of any failure in its place. For any other call that
  // does not wait, it is before Submit returns.
  template <typename In, typename OnAnswer>
  WaitId Submit(const CallId& call, In input, std::shared_ptr<Part> part, OnAnswer done) {
    using Result = absl::StatusOr<typename In::Answer>;
    return Append({.call = call, .input = std::move(input)},
                  {std::move(part), [done = std::move(done)](Coordinator::Answer& answer) {
                     done(answer.status.ok()
                              ? Result(std::any_cast<typename In::Answer>(std::move(answer.value)))
                              : Result(answer.status));
                   }});
  }
  // For a call that neither waits nor is served.
  template <typename In>
  absl::StatusOr<typename In::Answer> Ask(const CallId& call, In input,
                                          std::shared_ptr<Part> part = nullptr) {
    absl::StatusOr<typename In::Answer> result;
    Submit(call, std::move(input), std::move(part), [&](auto told) { result = std::move(told); });
    return result;
  }
  // For an input that is no call.
  void Tell(Input input) { Append({.input = std::move(input)}, {}); }

  // Applies the next record of another model's log, which began as this one's did. `part` is the
  // one that the record's call brought. Nothing is answered, and time alone changes nothing until
  // an input is submitted.
  void Replay(Record record, std::shared_ptr<Part> part);

  // Whether the call was still waiting. If so, it has been answered with CANCELLED.
  bool Cancel(WaitId wait) { return wait != 0 && Ask({}, input::Cancel{wait}).value_or(false); }
  // As the inputs of these names.
  void Close(const absl::Status& reason) { Tell(input::Close{reason}); }
  void Reopen() { Tell(input::Reopen()); }
  // As Close, for a model that will not be saved either. It waits for no other shard any more.
  void Abandon(const absl::Status& reason);
  // The last completed step, also after Close. False, with no callback, after Abandon.
  bool Freeze(Engine::OnFrozen done);

  uint64_t identity() const { return identity_; }
  Engine& engine() const { return *engine_; }
  const std::shared_ptr<Engine>& shared_engine() const { return engine_; }
  // With no observer.
  Coordinator CopyCoordinator() const;
  // Returns a copy of what `look(const Job&)` returns, or of a member of Job.
  template <typename Look>
  auto Inspect(Look look) const {
    MutexLock lock(mu_);
    return std::invoke(look, coordinator_.job);
  }
  // What a waiting call lacks, or with 0 the step in progress.
  std::string Explain(WaitId wait = 0) const;
  // Without the name. A shard other than the first knows only its memory and its tables' rows.
  ModelInfo Info() const;

 private:
  // A call from its record until its answer.
  struct OpenCall {
    std::shared_ptr<Part> part;
    std::function<void(Coordinator::Answer&)> done;
  };

  HostedModel(std::shared_ptr<Engine> engine, Coordinator coordinator, uint64_t identity,
              Clock& clock, absl::Duration ahead, Ties ties);
  static std::shared_ptr<HostedModel> Start(std::shared_ptr<Engine> engine, Coordinator coordinator,
                                            uint64_t identity, Clock& clock, absl::Duration ahead,
                                            Ties ties);
  absl::Time Now() const { return clock_.Now() + ahead_; }
  // A record with no number is new, and is given one, the time, and its part's findings.
  WaitId Append(Record record, OpenCall call);

  const std::shared_ptr<Engine> engine_;
  const uint64_t identity_;
  Clock& clock_;
  const absl::Duration ahead_;  // The model's time, less the clock's.
  const Ties ties_;

  mutable Mutex mu_;  // Before the engine's.
  uint64_t last_record_ ABSL_GUARDED_BY(mu_) = 0;
  Coordinator coordinator_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<uint64_t, OpenCall> calls_ ABSL_GUARDED_BY(mu_);  // By their records.
  Alarm alarm_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool
