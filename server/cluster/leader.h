// Shard 0's end of the shard protocol.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "base/threads/clock.h"
#include "base/threads/mutex.h"
#include "model/hosted_model.h"
#include "server/cluster/notes.h"

namespace gradpool::cluster {

// Holds back shard 0's part of a split call until every follower has given a receipt for its own,
// and sends the followers the models' orders. In a cluster of one it has nothing to do. Invariants:
//  1. A call is decided only with a receipt from every follower, for the same model and the same
//     digest. So no order ever names a part that a follower lacks.
//  2. Each receipt is answered by exactly one `close`, behind the call's orders. So no part is kept
//     for ever, even if the rest of its call never comes.
//  3. A model's orders are queued for all followers under its mutex, and so in one sequence.
//
// Thread-safe. Callbacks run with no lock held.
class Leader : public std::enable_shared_from_this<Leader> {
 public:
  // Queues a note for a follower, to be delivered in order. It runs under locks.
  using Send = std::function<void(int shard, const v1::Note&)>;
  // Gets what the followers have found, or why the call must end.
  using OnGathered = std::function<void(const absl::StatusOr<Findings>&)>;

  // A call whose missing parts have not begun to arrive for `patience` is aborted.
  static std::shared_ptr<Leader> Create(int shards, Clock& clock, absl::Duration patience,
                                        Send send);

  // Forgets every call and norm in progress, and from now on hears only notes of this generation.
  void BeginGeneration(uint64_t generation);
  // Takes `begun`, `receipt`, `withdrawn` and `squares`.
  void Receive(int shard, const v1::Note& note);

  // Shard 0's part of a call has begun to arrive. `model` is the identity of what it is for, or 0,
  // and `digest` is as in a receipt.
  // `done` runs at most once: on an abort, or after Gather. On success End must follow.
  absl::Status Begin(const CallId& call, uint64_t model, uint64_t digest, OnGathered done);
  // It is whole.
  void Gather(const CallId& call);
  // The call will lead to no more decisions.
  void End(const CallId& call);
  // The shards that have given no receipt for it.
  std::vector<int> Missing(const CallId& call) const;

  HostedModel::Ties TiesOf(uint64_t model);
  // The followers make a model from their parts of the call, or from what they have been offered.
  void AnnounceCreation(uint64_t model, const CallId& call) const;
  void AnnounceAdoption(uint64_t model) const;
  void Announce(uint64_t model, const Order& order);

 private:
  enum class Seen { kAbsent, kArriving, kWhole };

  struct Gathering {
    std::vector<Seen> parts;
    std::vector<uint64_t> models;  // What each shard takes the call to be for.
    std::vector<uint64_t> digests;
    Findings found;
    absl::Status failure;
    OnGathered done;  // Empty once it has run.
    absl::Time last_news;
  };

  struct Norm {
    std::map<int, double> squares;  // By shard, so that they add up in one order.
    std::function<void(double)> resume;
  };

  using Gatherings = std::map<AttemptId, Gathering>;
  using Later = std::vector<std::function<void()>>;

  Leader(int shards, Clock& clock, absl::Duration patience, Send send);

  // Runs `change` under the lock, and then what it has left for later.
  void Locked(absl::FunctionRef<void(Later&)> change);
  Gatherings::iterator Hear(const AttemptId& attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Settle(Gatherings::iterator entry, Later& later) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Close(Gatherings::iterator entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void AbortStalled(Later& later) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void AddSquares(uint64_t model, int shard, double squares, Later& later)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Broadcast(const v1::Note& note) const;

  const int shards_;
  Clock& clock_;
  const absl::Duration patience_;
  const Send send_;

  mutable Mutex mu_;  // After a model's.
  uint64_t generation_ ABSL_GUARDED_BY(mu_) = 0;
  Gatherings gatherings_ ABSL_GUARDED_BY(mu_);
  std::map<uint64_t, Norm> norms_ ABSL_GUARDED_BY(mu_);  // By model.
  Alarm alarm_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool::cluster
