// All that is known of a model apart from its tensors.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "accumulator/freshness.h"
#include "accumulator/reply_cache.h"
#include "model/health/health.h"
#include "model/ledger/ledger.h"
#include "model/saved.h"
#include "model/workers/bulletin.h"
#include "model/workers/claims.h"
#include "model/workers/pace.h"
#include "model/workers/quorum.h"
#include "model/workers/roster.h"

namespace gradpool {

// A push that counts, but whose gradients no standby has been sent, and whose sender has not been
// told so. A failover takes it back, and the sender's retry brings it again.
struct UncopiedPush {
  CallId call;
  std::string worker;
  double weight = 0;
  BatchRequests batches;
  bool was_awaited = false;
};

// The state that decisions read and change. Not thread-safe.
//
// Invariants, between two records:
//  1. `round.step` is `published`, or one more from the flush of a model with no optimizer until
//     its Assign.
//  2. `round.count` pushes have been ordered added since the last flush or load. The ledger has
//     exactly their batches in that step, and the bulletin their riders.
struct Job {
  Job(std::shared_ptr<const ModelSpec> spec, uint64_t incarnation, int64_t max_workers,
      absl::Time now);
  // Restore is for a new job. Neither has the tensors, nor the step in progress.
  SavedModel Save() const;
  void Restore(SavedJob saved, int64_t step);

  // With today's settings, hyperparameters and tables.
  ModelSpec CurrentSpec() const;
  // Without what only the shares know.
  ModelInfo Describe(absl::Time at) const;
  // What the step in progress lacks.
  std::string Explain(absl::Time at) const;

  // ---- Steps ----

  Freshness freshness() const { return {incarnation, round.step, settings.max_staleness}; }
  Bookmark bookmark() const { return {incarnation, published, bulletin.revision()}; }
  bool AwaitsAssign() const { return round.step > published; }
  void BeginRound(int64_t step);
  void Publish(int64_t step);
  // The hyperparameters and extras that rode with the push stay.
  void Retract(const UncopiedPush& push);

  // ---- Workers ----

  bool IsPresent(const std::string& name) const {
    return roster.IsPresent(name, settings.lease, now);
  }
  // ResourceExhausted for a new worker while `max_workers` others are present.
  absl::Status CheckRoomFor(const std::string& worker) const;
  // As CheckRoomFor, and the name must be valid.
  absl::Status CheckWorker(const std::string& worker) const;
  // Renews the worker's lease, if it has one. Does nothing for a name that CheckWorker refuses.
  void Hear(const std::string& worker);
  std::vector<std::string> LeaseHolders() const;
  // Ends the leases that have run out, and asks to be woken for the next.
  void ExpireLeases(absl::Time waiting_since);

  // ---- Batches ----

  BatchGrant Deal(const std::string& worker, const std::string& data, const BatchRequest& request,
                  bool is_out);
  BatchGrants DealAfterPush(const std::string& worker, const BatchRequests& requests);
  // Frees the batches of those who are gone or have stopped. Returns when the next may be.
  absl::Time ExpireReaders();
  // Whether the step lacks the push of a worker that was told it would wait.
  bool AwaitsATail();

  void WakeBy(absl::Time when) { wake_at = std::min(wake_at, when); }

  const std::shared_ptr<const ModelSpec> spec;  // As it was created, with outlines for variables.
  const int64_t max_workers;
  uint64_t incarnation;
  uint64_t origin;  // Its first incarnation, which no load or restore changes.

  absl::Time now;                               // That of the latest record.
  absl::Time wake_at = absl::InfiniteFuture();  // Before this, time alone changes nothing.
  absl::Status closed;                          // Why calls fail, or OK.
  bool is_gone = false;

  Settings settings;
  HyperparametersByGroup starting_hyperparameters;  // Empty if they are not known.
  Bulletin bulletin;
  Round round;
  bool copies_pushes = false;          // For a standby.
  std::vector<UncopiedPush> uncopied;  // Of the round, if it does.
  int64_t published = 0;               // The step that a read ordered now would find.
  int64_t accepted = 0;
  int64_t stale = 0;
  Pace pace;
  Health health;

  Roster roster;
  std::set<std::string>
      restored_holders;  // They had a lease when it was saved, and have not pushed.
  absl::Time restored_leases_end;
  Claims claims;
  Ledger ledger;
  std::set<std::string> awaited;  // Their passes have ended on batches that they have yet to push.

  std::map<std::string, Table> tables;        // With today's options.
  int64_t date = 0;                           // The latest of any record.
  absl::Time tend_at = absl::InfinitePast();  // When rows are next to be expired.
};

}  // namespace gradpool
