// The other shards' end of the shard protocol.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "base/threads/mutex.h"
#include "server/cluster/notes.h"
#include "server/registry.h"

namespace gradpool::cluster {

// Keeps the parts of split calls, and hands them to their models' engines with shard 0's orders. It
// decides nothing. Invariants:
//  1. A part that has a receipt stays until shard 0 serves or closes its call, or a new generation
//     begins. Its sender's going frees nothing, for shard 0 may have counted the call already.
//  2. Notes come in the sequence in which shard 0 sent them, each once, or else a new generation
//     follows, in which every shard starts from one checkpoint.
//
// Thread-safe, but notes must be received one at a time. Create it with std::make_shared.
class Follower : public std::enable_shared_from_this<Follower> {
 public:
  // Queues a note for shard 0, to be delivered in order. It runs under a lock.
  using Send = std::function<void(const v1::Note&)>;
  // Gives what is to hear of a model that is frozen for the next checkpoint.
  using OnSave = std::function<Engine::OnFrozen(const std::string& name)>;

  struct StagedCall {
    Part part;
    std::string name;
    std::shared_ptr<HostedModel> model;  // Null if there is none of that name here.
    std::function<std::shared_ptr<HostedModel>(uint64_t identity)> create;
    uint64_t digest = 0;
    std::function<void(const absl::Status&)> closed;  // Answers a call that is not served.
  };

  // Closes the registry, until a generation opens it.
  Follower(Shard shard, server::Registry& registry, Send send, OnSave on_save);

  // Drops all models and parts. Calls fail with `reason` until Open for the same generation.
  void BeginGeneration(uint64_t generation, const absl::Status& reason);
  // These two take models that have been read from a checkpoint, unless a later generation has
  // begun. An offer, of at most one, is kept until shard 0 adopts or forgets it.
  void Open(uint64_t generation, const server::Objects& models);
  void Offer(uint64_t generation, const server::Objects& models);
  // Takes no more parts, ever. Those that it has may have counted, so they still await shard 0.
  void Close(const absl::Status& reason);

  HostedModel::Ties TiesOf(uint64_t model);
  // Tells shard 0 that a change to the model was left half done here.
  void ReportBroken(uint64_t model);

  // Takes all that shard 0 sends but chores.
  void Receive(const v1::Note& note);

  // What the notes lead to, for whoever gets shard 0's word by another way. One at a time.
  void Create(uint64_t model, const CallId& call);
  void Adopt(uint64_t model);
  void Forget(uint64_t model);
  // These two may be null. An order to serve takes its call's part for good.
  std::shared_ptr<HostedModel> Find(uint64_t model) const;
  std::shared_ptr<Part> PartFor(uint64_t model, const Order& order);

  // A part is on its way. Stage or Withdraw must follow.
  void Begin(const CallId& call);
  // Gives the receipt.
  absl::Status Stage(const CallId& call, StagedCall staged);
  // The call has ended here, whether or not that was shard 0's doing.
  void Withdraw(const CallId& call, bool was_staged);

  size_t num_staged() const;

 private:
  using Named = std::pair<std::string, std::shared_ptr<HostedModel>>;

  void Tell(v1::Note note) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Null if there is none.
  std::shared_ptr<StagedCall> FindCall(const AttemptId& attempt, bool remove);
  // Requires `changing_`.
  void Install(const Named& model);
  Named FindNamed(uint64_t model) const;
  void Apply(uint64_t model, const Order& order);

  const Shard shard_;
  server::Registry& registry_;
  const Send send_;
  const OnSave on_save_;

  // Held while models come and go, which runs callbacks. Before the registry's.
  Mutex changing_;
  absl::Status closed_ ABSL_GUARDED_BY(changing_);
  Named offered_ ABSL_GUARDED_BY(changing_);

  mutable Mutex mu_;
  uint64_t generation_ = 0;  // It changes under both mutexes.
  // By identity. A new model may take the name of one whose last orders are yet to come.
  std::map<uint64_t, Named> models_ ABSL_GUARDED_BY(mu_);
  // The parts themselves belong to whoever receives the notes.
  std::map<AttemptId, std::shared_ptr<StagedCall>> staged_ ABSL_GUARDED_BY(mu_);
  std::map<uint64_t, std::function<void(double)>> norms_ ABSL_GUARDED_BY(mu_);  // By model.
};

}  // namespace gradpool::cluster
