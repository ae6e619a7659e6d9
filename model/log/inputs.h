// Everything that can happen to a model, without its tensors.
//
// Each input has a Decide, which runs under the model's mutex and must be deterministic. What it
// returns says how its call is answered:
//
//   StatusOr<Answer>   at once. A retry gets the same answer, and a closed model or a refused part
//                      fails the call before Decide runs.
//   Status             through the Coordinator, perhaps later. A failure is the answer.
//   void               there is no call, and it is decided even while the model is closed.
//
// A Decide that fails has issued no order, and changed nothing that a checkpoint holds.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "accumulator/conditional_accumulator.h"
#include "gradpool/results.h"
#include "model/engine/changes.h"
#include "model/saved.h"
#include "model/workers/bulletin.h"
#include "model/workers/claims.h"
#include "spec/dataset.h"

namespace gradpool {

class Coordinator;
struct Job;

using Done = std::monostate;

struct PushVerdict {
  bool accepted = false;
  int64_t step = 0;       // The global step once the push had been dealt with.
  int64_t next_step = 0;  // The step whose variables its sender should go on with.
  uint64_t incarnation = 0;
  int64_t stale_streak = 0;
  std::string warning;
  bool has_target_weight = false;
  BatchGrants batches;  // As of the answer, and not remembered.
};

// What shard 0 adds to a read of the variables.
struct Tidings {
  News news;
  PushVerdict verdict;  // For a Step.
};

struct TakenBatches {
  BatchOutcome outcome;
  BatchGrant grant;
  Bookmark job;
};

// The answer to a preview that cannot be decided without its elements. It is not remembered.
inline absl::Status Undecided() { return absl::UnknownError("the payload is needed"); }
inline bool IsUndecided(const absl::Status& status) { return absl::IsUnknown(status); }

namespace input {

// ---- Training: training.cc ----

struct Push {
  using Answer = PushVerdict;
  absl::Status Decide(Coordinator& model) const;

  std::string worker;
  Stamp stamp;
  double weight = 1;
  Bulletin::Riders riders;
  BatchRequests batches;
  uint64_t digest = 0;               // Of the gradients, or 0.
  std::optional<uint64_t> revision;  // Of the result that it was computed from.
  bool is_preview = false;           // The gradients are outlines.
  ChangesWanted changes = ChangesWanted::kNone;
};

// As on the wire. It may be repeated.
struct Report {
  struct Answer {
    bool is_enough;
    BatchGrants batches;
  };
  absl::StatusOr<Answer> Decide(Coordinator& model) const;

  std::string worker;
  Stamp stamp;
  double weight = 0;
  BatchRequests batches;
};

// A push, and a read of the step that counts it. If its wait is cancelled, the push stays counted.
struct Step {
  using Answer = Tidings;
  absl::Status Decide(Coordinator& model) const;

  Push push;
  Bookmark since;
};

struct Pull {
  using Answer = Tidings;
  absl::Status Decide(Coordinator& model) const;

  std::string worker;  // May be empty.
  int64_t min_step = 0;
  Bookmark since;
};

// A read, or a call on a table's rows, that needs only its place between two steps.
struct Serve {
  using Answer = Done;
  absl::Status Decide(Coordinator& model) const;

  std::string worker;  // May be empty.
};

// These two are for a model with no optimizer.
struct TakeGradient {
  using Answer = Tidings;
  absl::Status Decide(Coordinator& model) const;
};

struct Assign {
  using Answer = int64_t;  // The new step.
  absl::StatusOr<Answer> Decide(Coordinator& model) const;

  // The step that the caller means to end, and the incarnation under which it took that.
  std::optional<int64_t> step;
  uint64_t taken_under = 0;
};

// ---- Who is there, and how they share out work: sharing.cc ----

// For a worker that opens the model with a definition.
struct Join {
  using Answer = std::vector<std::string>;  // Warnings of how that differs.
  absl::StatusOr<Answer> Decide(Coordinator& model) const;

  std::string worker;  // May be empty.
  ModelSpec wanted;
  bool update = false;  // Other starting hyperparameters replace the model's.
};

// A worker's later connections have higher numbers.
struct Heartbeat {
  void Decide(Coordinator& model) const;

  std::string worker;
  uint64_t connection = 0;
};

struct Disconnect {
  void Decide(Coordinator& model) const;

  std::string worker;
  uint64_t connection = 0;
};

struct Leave {
  using Answer = Done;
  absl::StatusOr<Answer> Decide(Coordinator& model) const;

  std::string worker;
};

struct Claim {
  using Answer = bool;
  absl::StatusOr<Answer> Decide(Coordinator& model) const;

  std::string key;
};

struct ClaimPart {
  using Answer = PartClaim;
  absl::StatusOr<Answer> Decide(Coordinator& model) const;

  std::string worker;
  PartRequest request;
};

// TakeBatches and BeginTask are as on the wire, and may be repeated. While one waits, its worker is
// idle, and Try is repeated until it has a value.
struct TakeBatches {
  using Answer = TakenBatches;
  absl::Status Decide(Coordinator& model) const;
  absl::StatusOr<std::optional<Answer>> Try(Job& job, absl::Time began) const;
  std::string Explain() const;

  std::string worker;
  std::string data;
  BatchRequest batches;
  std::optional<Bookmark> unpushed;
  bool wait = true;
};

struct BeginTask {
  using Answer = TaskClaim;
  absl::Status Decide(Coordinator& model) const;
  absl::StatusOr<std::optional<Answer>> Try(Job& job, absl::Time began) const;
  std::string Explain() const;

  std::string worker;
  std::string key;
  Bookmark since;
  bool wait = true;
};

struct EndTask {
  using Answer = Done;
  absl::StatusOr<Answer> Decide(Coordinator& model) const;

  std::string worker;
  std::string key;
  Bookmark since;
  bool is_finished = true;
};

// ---- Changes outside of the steps: managing.cc ----

struct SetHyperparameters {
  using Answer = Done;
  absl::StatusOr<Answer> Decide(Coordinator& model) const;

  HyperparametersByGroup changes;
};

struct Reconfigure {
  using Answer = Done;
  absl::StatusOr<Answer> Decide(Coordinator& model) const;

  Settings values;
  std::vector<std::string> names;  // Of those to take.
};

struct ReconfigureTable {
  using Answer = Done;
  absl::StatusOr<Answer> Decide(Coordinator& model) const;

  std::string table;
  Table values;
  std::vector<std::string> names;  // Of the options to take.
};

struct Edit {
  using Answer = bool;  // Whether `only_at` allowed it.
  absl::StatusOr<Answer> Decide(Coordinator& model) const;

  std::vector<std::string> names;  // Of the variables, on whichever shards they are.
  Extras extras;
  std::optional<Bookmark> only_at;
  std::string worker;
};

struct GetState {
  using Answer = ModelState;  // With no tensors.
  absl::Status Decide(Coordinator& model) const;

  std::string worker;  // The tasks that it is doing count as finished.
};

// Drops the step in progress, and ends the Steps that wait for it as not accepted.
struct Load {
  using Answer = Done;
  absl::StatusOr<Answer> Decide(Coordinator& model) const;

  ModelState state;  // With no tensors.
  uint64_t incarnation = 0;
};

// The last completed step, also while the model is closed.
struct Save {
  using Answer = SavedModel;  // With no tensors.
  absl::Status Decide(Coordinator& model) const;
};

// Fails the waiting calls, and all later ones, with `reason`.
struct Close {
  void Decide(Coordinator& model) const;

  absl::Status reason;
  bool is_for_good = false;  // The model will not be saved either.
};

// Undoes Close. Those who held a lease when the model was saved have one period to push.
struct Reopen {
  void Decide(Coordinator& model) const;
};

// ---- Waits: coordinator.cc ----

// The first record after a failover. No call waits any more, the pushes that were not copied no
// longer count, and the model is open.
struct TakeOver {
  void Decide(Coordinator& model) const;
};

// Ends a call that is still waiting, with CANCELLED.
struct Cancel {
  using Answer = bool;  // Whether it was.
  absl::StatusOr<Answer> Decide(Coordinator& model) const;

  WaitId wait = 0;
};

// The time that the coordinator asked to be woken at has come.
struct Wake {
  void Decide(Coordinator& model) const;
};

}  // namespace input

using Input = std::variant<input::Push, input::Report, input::Step, input::Pull, input::Serve,
                           input::TakeGradient, input::Assign, input::Join, input::Heartbeat,
                           input::Disconnect, input::Leave, input::Claim, input::ClaimPart,
                           input::TakeBatches, input::BeginTask, input::EndTask,
                           input::SetHyperparameters, input::Reconfigure, input::Edit,
                           input::GetState, input::Load, input::Save, input::Close, input::Reopen,
                           input::TakeOver, input::Cancel, input::Wake, input::ReconfigureTable>;

}  // namespace gradpool
