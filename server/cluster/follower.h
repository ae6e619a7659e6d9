// The other shards' end of the shard protocol.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/runtime.h"
#include "base/threads/mutex.h"
#include "model/engine/engine.h"
#include "server/cluster/notes.h"

namespace gradpool::cluster {

// A model as a follower has it.
struct Share {
  uint64_t identity = 0;
  std::shared_ptr<Engine> engine;  // Null if there is no such model here.
};

// One shard's part of a split call, checked and ready for whatever shard 0 decides.
struct Part {
  struct Creation {
    std::string name;
    ModelSpec spec;
    Charged<NamedTensors> pieces;
  };

  Share share;
  uint64_t digest = 0;
  absl::Status refusal;  // If the part is not valid.
  Charge growth;         // For the rows that a push may create, until it is decided.

  // What the call brings, if anything.
  std::optional<Creation> creation;
  std::optional<Engine::Core::Offer> push;
  std::shared_ptr<Charged<NamedTensors>> assignment;
  std::shared_ptr<Charged<VariableEdit>> edit;
  std::shared_ptr<Parameters::Loadable> state;
  int64_t state_step = 0;

  // Answers the call from the store, if it is served. `bytes` is as for Strand.
  Engine::Task serve;
  size_t bytes = 0;
  // Answers it otherwise.
  std::function<void(const absl::Status&)> closed;
};

// Keeps the parts of split calls, and does with them what shard 0 announces. It decides nothing.
//
// Thread-safe, but notes must be received one at a time. Callbacks run with no lock held.
class Follower : public std::enable_shared_from_this<Follower> {
 public:
  // Queues a note for shard 0, to be delivered in order. It runs under a lock.
  using Send = std::function<void(const v1::Note&)>;
  // Asks for a model to be frozen for a checkpoint, before the next note is received.
  using OnSave = std::function<void(const std::string& name, Engine& engine)>;

  // Create it with std::make_shared.
  Follower(Shard shard, const Runtime& runtime, Send send, OnSave on_save);

  // Drops all models and parts. Calls fail with `reason` until Open for the same epoch.
  void BeginEpoch(uint64_t epoch, const absl::Status& reason);
  // Does nothing if a later epoch has begun.
  void Open(uint64_t epoch, std::map<std::string, Share> models);
  // Keeps a model that has been read from a checkpoint, until shard 0 adopts or forgets it.
  void Offer(uint64_t epoch, std::string name, Share share);
  // Tells shard 0 that a change to the model was left half done here.
  void ReportBroken(uint64_t model);
  // Takes no more parts. Those that it has may have counted, so they still await shard 0.
  void Close(const absl::Status& reason);
  Sharding ShardingOf(uint64_t model);

  // Takes all that shard 0 sends but chores.
  void Receive(const v1::Note& note);

  // Fails while it is closed.
  absl::StatusOr<Share> Find(const std::string& name) const;
  std::map<std::string, Share> All() const;

  // A part is on its way. Stage or Withdraw must follow.
  void Begin(const CallId& call);
  // Gives the receipt. From then on only shard 0, or a new epoch, frees the part.
  absl::Status Stage(const CallId& call, Part part);
  // The call has ended here, whether or not that was shard 0's doing.
  void Withdraw(const CallId& call, bool was_staged);

  size_t num_staged() const;

 private:
  void Tell(v1::Note note) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Create(uint64_t model, Part::Creation creation);
  void UsePart(const v1::Note& note, Part& part);
  void ClosePart(const v1::Note& note);
  void ChangeModel(const v1::Note& note);
  void SettleOffer(const v1::Note& note);

  const Shard shard_;
  const Runtime runtime_;
  const Send send_;
  const OnSave on_save_;

  mutable Mutex mu_;
  uint64_t epoch_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Status closed_ ABSL_GUARDED_BY(mu_);
  bool is_final_ ABSL_GUARDED_BY(mu_) = false;  // No epoch will open it again.
  std::map<std::string, Share> by_name_ ABSL_GUARDED_BY(mu_);
  std::map<uint64_t, std::pair<std::string, std::shared_ptr<Engine>>> models_ ABSL_GUARDED_BY(mu_);
  std::pair<std::string, Share> offered_ ABSL_GUARDED_BY(mu_);
  // The parts themselves belong to whoever receives the notes.
  std::map<Ticket, std::shared_ptr<Part>> staged_ ABSL_GUARDED_BY(mu_);
  std::map<uint64_t, std::function<void(double)>> norms_ ABSL_GUARDED_BY(mu_);  // By model.
};

}  // namespace gradpool::cluster
