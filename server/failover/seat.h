// Which of its shard's seats a daemon has, and when it asks etcd for another.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/failover/partner.h"
#include "server/failover/standby.h"

namespace gradpool::failover {

// A daemon begins as a spare, with no state. It claims an empty shard, or joins the primary as its
// standby and may then take over. It never steps down: one that has lost its seat is over.
//
// A primary secures an entry only if no other daemon can have become primary without it:
//  1. While etcd may list its standby, the standby must have acknowledged the entry. A takeover
//     changes the same key as the standby's dismissal, so only one of the two happens.
//  2. Unless etcd has listed its standby, its own lease must last. A spare claims the shard only
//     once etcd has seen that lease run out.
class Seat {
 public:
  struct Events {
    std::function<void()> on_promoted;
    // The standby has the whole state, and is to be given the checkpoints.
    std::function<void(std::function<void()> done)> on_partner_whole;
    // A primary that is leaving has no standby to hand over to.
    std::function<void()> on_left_alone;
    std::function<void(const std::string& why)> on_over;
  };

  // A daemon that has been silent for this long is replaced, or done without.
  static constexpr absl::Duration kLongestSilence = absl::Seconds(2);

  Seat(const Desk& desk, Journal& journal, Replica& replica, Events events);

  bool is_primary() const { return term_ != 0; }
  int64_t term() const { return term_; }
  const std::optional<View>& view() const { return view_; }
  // Null if there is none.
  Partner* partner() const { return partner_.get(); }
  const Standby* standby() const { return standby_.get(); }
  bool has_ready_standby() const { return partner_ && is_partner_listed_; }
  // Whether it is a primary that can secure nothing until etcd is back.
  bool is_stuck() const;
  // What an operator should know.
  std::vector<std::string> Warnings() const;

  void Hear(View view);
  // Takes the letters between a primary and its standby, but for Filing and Stop.
  void Receive(const Contact& from, Letter letter);
  // For news of etcd or of another daemon, and now and then. `is_tick` repeats what may be lost.
  void Reconsider(bool is_tick);
  // After any event: sends, acknowledges and secures what can be.
  void Advance();

  // A standby has itself taken off the list, and a primary hands over.
  void Leave() { is_leaving_ = true; }
  // For a primary that has written its last checkpoint. With `stops_standby` that stops too.
  void Vacate(bool stops_standby);
  void Close();

 private:
  bool IsLost(const Contact& other) const;
  bool IsAbandoned(const Seats& seats) const;
  void SendJoin(const Contact& primary);
  void OnJoin(const Contact& from, const letter::Join& join);
  void Promote(const Seats& seats);
  void AsPrimary(const Seats& seats, bool is_tick);
  void AsStandby(const Seats& seats, bool is_tick);
  void AsSpare(const Seats& seats, bool is_tick);
  // Logs it, if it is news.
  void Hesitate(std::string why);

  const Desk& desk_;
  Journal& journal_;
  Replica& replica_;
  const Events events_;
  std::optional<View> view_;
  // The shard's. If etcd has gone back to an earlier term, those of the latest, with no standby.
  Seats seats_;
  bool is_forgotten_ = false;  // etcd has.
  bool is_leaving_ = false;

  // As a primary.
  int64_t term_ = 0;
  bool has_taken_over_ = false;
  int64_t inherited_checkpoint_ = 0;
  bool is_vacating_ = false;
  std::shared_ptr<Partner> partner_;
  bool is_partner_listed_ = false;
  std::optional<int64_t> offered_at_;  // The last revision on which the partner was proposed.

  // As a standby.
  std::unique_ptr<Standby> standby_;
  bool is_asked_to_take_over_ = false;
  bool has_bid_ = false;  // To take over.

  // As a spare.
  absl::Time abandoned_since_ = absl::InfiniteFuture();
  uint64_t asked_to_join_ = 0;
  std::string hesitation_;
};

}  // namespace gradpool::failover
