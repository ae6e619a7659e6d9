// A daemon's part in a cluster that etcd keeps the seats of.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradpool/v1/service.pb.h"
#include "server/cluster/peers.h"
#include "server/failover/follow.h"
#include "server/failover/lead.h"
#include "server/failover/seat.h"

namespace gradpool::failover {

inline absl::Status NotThePrimary(const std::vector<std::string>& reasons = {}) {
  std::string text = "this daemon is not its shard's primary";
  for (const std::string& reason : reasons) text += "; " + reason;
  return Retryable(absl::UnavailableError(text));
}

// The one way into the failover protocol, which keeps the promise Survives. Its methods are
// thread-safe, may be called under any lock, and only queue work for its thread. Callbacks run on
// that thread, or at once if the member is over. Create it with std::make_shared.
class Member final : public server::Peers, public std::enable_shared_from_this<Member> {
 public:
  // What it needs of the rest of the daemon. None may wait.
  struct Hooks {
    // This daemon is now a primary, with the shard's state or with none.
    std::function<void(bool has_state)> on_promoted;
    // On shard 0: as Lead's.
    std::function<void(const server::Loss&)> on_loss;
    // On a primary, as Seat's.
    std::function<void(std::function<void()> done)> on_partner_whole;
    std::function<void(uint64_t generation)> on_generation;  // On the other shards.
    std::function<void(int shard, const v1::Note&)> on_note;
    // On a standby.
    std::function<void(letter::Filing, OnFiled)> on_filing;
    std::function<void()> on_stop;
    // It has lost or given up its seat and its state, and will take no further part.
    std::function<void(const absl::Status& failure)> on_over;
  };

  // What other threads may know of it. It is a fifth of a second old at most.
  struct Standing {
    std::vector<v1::ShardSeats> shards;
    std::vector<std::string> warnings;
    std::string delay;       // What confirming has been waiting for, if that has taken long.
    bool is_placed = false;  // Its shard has a primary, which may be this daemon.
    bool is_stuck = false;   // As Seat's.
    bool has_ready_standby = false;
    std::map<int, Contact> peers;
  };

  // `thread` runs its tasks one at a time and in order, and must last until the member is over.
  Member(server::Daemon& daemon, Contact self, Executor& thread, Courier& courier, Arbiter& arbiter,
         Hooks hooks);
  void Start();

  const Contact& self() const { return desk_.self; }
  bool is_primary() const { return is_primary_; }
  // On shard 0, the generation in which calls are being decided. Otherwise 0.
  uint64_t generation() const { return open_generation_; }
  std::shared_ptr<const Standing> standing() const;

  // ---- From the arbiter and the courier ----

  void Hear(View view);
  void Receive(Contact from, Letter letter);
  // A daemon has been found to be gone.
  void Reconsider();

  // ---- For calls. What is done in another generation than the present one is dropped. ----

  HostedModel::Ties TiesOf(uint64_t model);
  // Before anybody else can reach it.
  void NoteCreated(const std::string& name, const CallId& call, const server::Hosted& created,
                   bool is_from_checkpoint = false);
  void NoteDeleted(uint64_t identity, const CallId& call);
  void NoteSource(const CallId& call, int64_t checkpoint);
  // Has the accumulator's effects journalled.
  void Listen(const server::Hosted& accumulator, uint64_t generation);
  // `done` hears OK once all that has been done so far is confirmed. That also shows that this
  // daemon was still the primary after the call.
  void WhenConfirmed(uint64_t generation, std::function<void(const absl::Status&)> done);

  // ---- For checkpoints ----

  // Replaces the state. With a lineage of 0 there is none.
  void Install(uint64_t lineage, server::Objects objects);
  // On shard 0, once every shard has installed the same checkpoint.
  void NoteRestored(uint64_t generation);
  // The outcome is NotFound if there is no standby.
  void File(letter::Filing filing, const OnFiled& done);

  // ---- Ending ----

  // Gives up its seat to the other daemon. If there is none, `on_alone` runs, and Vacate is to
  // follow the last checkpoint.
  void Leave(std::function<void()> on_alone);
  void Vacate(bool stops_standby);
  void End(const absl::Status& failure);

  // As Peers. The shards are those of the primaries.
  void Send(int shard, const v1::Note& note) override;
  std::string NameOf(int shard) const override;
  std::string FindTrouble(absl::Duration silence, absl::Time since) const override;

 private:
  // `otherwise` runs in place of the task if the member is over.
  void Post(std::function<void()> task, std::function<void()> otherwise = {});
  void Append(uint64_t generation, const std::shared_ptr<Pending>& pending,
              std::function<void()> append = {});
  void Advance();
  void Tick();
  void Dispatch(const Contact& from, Letter letter);
  void OnPromoted();
  void EndNow(const absl::Status& failure);
  void Publish();

  Desk desk_;
  const Hooks hooks_;
  std::atomic<bool> is_primary_ = false;
  std::atomic<uint64_t> open_generation_ = 0;

  // These belong to the thread.
  Replica replica_{desk_};
  Journal journal_{desk_, replica_};
  Seat seat_;
  std::optional<Lead> lead_;
  std::optional<Follow> follow_;
  // It may come before this daemon has heard from etcd that it is the primary.
  std::optional<std::pair<Contact, letter::Survey>> early_survey_;
  std::function<void()> on_alone_;
  std::optional<absl::Status> ending_;
  bool is_over_ = false;
  uint64_t confirmed_at_last_look_ = 0;
  absl::Time last_progress_;

  mutable Mutex mu_;                       // Innermost, but for the thread's.
  Executor* thread_ ABSL_GUARDED_BY(mu_);  // Null once it is over.
  std::shared_ptr<const Standing> standing_ ABSL_GUARDED_BY(mu_) = std::make_shared<Standing>();
};

}  // namespace gradpool::failover
