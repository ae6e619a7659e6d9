#include "server/failover/seat.h"

#include <algorithm>
#include <utility>

#include "base/text/log.h"
#include "base/text/text.h"

namespace gradpool::failover {
namespace {

// A primary with no standby is the only one that has the last steps. If it may only be frozen, a
// spare waits this long before it gives them up.
constexpr absl::Duration kSilenceThatAbandons = absl::Minutes(1);
// How long a spare waits for the daemon whose folder has a newer checkpoint: after a loss, and
// after a shutdown, from which that daemon is all but sure to return.
constexpr absl::Duration kWaitForNewerFolder = absl::Seconds(15);
constexpr absl::Duration kWaitAfterShutdown = absl::Minutes(10);
// Longer than a takeover takes.
constexpr absl::Duration kWorthReporting = absl::Seconds(4);

}  // namespace

Seat::Seat(const Desk& desk, Journal& journal, Replica& replica, Events events)
    : desk_(desk), journal_(journal), replica_(replica), events_(std::move(events)) {}

bool Seat::IsLost(const Contact& other) const {
  const Courier::Hearing hearing = desk_.courier.Listen(other);
  return hearing.is_gone || hearing.silence >= kLongestSilence;
}

bool Seat::IsAbandoned(const Seats& seats) const {
  const auto is_gone = [&](const Contact& other) {
    if (other.id == 0) return true;
    const Courier::Hearing hearing = desk_.courier.Listen(other);
    return (hearing.is_gone || hearing.silence >= kSilenceThatAbandons) &&
           std::ranges::count(view_->present, other, &View::Present::contact) == 0;
  };
  const bool is_primary_gone = is_gone(seats.primary);
  return is_gone(seats.standby) && is_primary_gone;
}

void Seat::Hear(View view) {
  const int shard = desk_.daemon.shard.index;
  const Seats told = view.SeatsOf(shard);
  const bool is_news = told.revision != seats_.revision;
  is_forgotten_ = told.term < seats_.term;
  seats_ = is_forgotten_ ? Seats{seats_.primary, {}, seats_.term, seats_.checkpoint, told.revision}
                         : told;
  for (const auto& [index, seats] : view.shards) {
    if (seats.checkpoint > desk_.daemon.highest_checkpoint)
      desk_.daemon.highest_checkpoint = seats.checkpoint;
  }
  view_ = std::move(view);
  Reconsider(/*is_tick=*/false);
  if (!is_news || !is_primary()) return;
  if (partner_) desk_.courier.Send(partner_->contact(), letter::Poke());
  const Contact leader = view_->SeatsOf(0).primary;
  if (shard != 0 && leader.id != 0) desk_.courier.Send(leader, letter::Poke());
}

void Seat::Reconsider(bool is_tick) {
  if (!view_) {
    if (is_leaving_) events_.on_over("");
    return;
  }
  const Seats now = seats_;
  if (!is_primary() && now.primary.id == desk_.self.id) Promote(now);
  if (is_primary()) return AsPrimary(now, is_tick);
  standby_ ? AsStandby(now, is_tick) : AsSpare(now, is_tick);
}

void Seat::Promote(const Seats& seats) {
  term_ = seats.term;
  hesitation_.clear();
  has_taken_over_ = has_bid_;
  if (has_taken_over_) {
    inherited_checkpoint_ = seats.checkpoint;
    Log(LogLevel::kWarning, absl::StrFormat("this daemon has taken over shard %d from %s",
                                            desk_.daemon.shard.index, standby_->primary().address));
    desk_.courier.Send(standby_->primary(), letter::Poke());
    journal_.Secure(journal_.last());
  } else {
    // What it has from an earlier primary may lack work that was acknowledged.
    journal_.Clear(FailingOver());
  }
  standby_.reset();
  events_.on_promoted();
}

void Seat::AsPrimary(const Seats& seats, bool is_tick) {
  if (seats.primary.id != desk_.self.id) {
    return events_.on_over(
        is_leaving_ ? "" : absl::StrFormat("%s has taken over", seats.primary.address));
  }
  Seats wanted = {desk_.self,
                  {},
                  term_,
                  std::max<int64_t>(desk_.daemon.newest_checkpoint, inherited_checkpoint_),
                  seats.revision};
  bool must_write = is_forgotten_;
  if (partner_) {
    const Contact other = partner_->contact();
    const bool is_listed = seats.standby == other;
    const bool is_lost = partner_->is_outdated() || IsLost(other);
    if (is_listed && !std::exchange(is_partner_listed_, true))
      Log(LogLevel::kInfo, absl::StrFormat("the standby at %s is ready", other.address));
    // Until the key has changed, a proposal that lists it may still take effect.
    const bool is_settled = offered_at_ != seats.revision;
    if (!is_listed && is_settled && (is_lost || is_partner_listed_)) {
      Log(is_leaving_ ? LogLevel::kInfo : LogLevel::kWarning,
          absl::StrFormat("shard %d goes on alone, without its standby at %s",
                          desk_.daemon.shard.index, other.address));
      partner_.reset();
      is_partner_listed_ = false;
      offered_at_.reset();
    } else if (is_lost) {
      must_write = true;
    } else if (partner_->WantsCheckpoints()) {
      events_.on_partner_whole([post = desk_.post, weak = std::weak_ptr(partner_)] {
        post([weak] {
          if (const auto partner = weak.lock()) partner->NoteHasCheckpoints();
        });
      });
    } else if (partner_->is_ready()) {
      wanted.standby = other;
      if (wanted != seats) offered_at_ = seats.revision;
      if (is_listed && is_leaving_ && !is_vacating_) desk_.courier.Send(other, letter::HandOver());
    }
  }
  if (is_vacating_ && !partner_) wanted.primary = {};
  if (wanted != seats || must_write) desk_.arbiter.Propose(wanted, {});
  if (is_leaving_ && !partner_) events_.on_left_alone();
  if (is_tick && partner_) partner_->Ship(/*even_so=*/true);
}

void Seat::AsStandby(const Seats& seats, bool is_tick) {
  const Contact primary = standby_->primary();
  if (seats.standby == desk_.self) {
    if (IsLost(primary) || (is_asked_to_take_over_ && !is_leaving_)) {
      has_bid_ = true;
      desk_.arbiter.Propose({desk_.self, {}, seats.term + 1, seats.checkpoint, seats.revision}, {});
    } else if (is_leaving_) {
      desk_.arbiter.Propose({primary, {}, seats.term, seats.checkpoint, seats.revision}, {});
    }
    return;
  }
  has_bid_ = false;
  // It keeps its state until a claim has succeeded, since etcd may have listed it meanwhile.
  if (seats.primary == primary || is_leaving_) return AsSpare(seats, is_tick);
  events_.on_over(absl::StrFormat("the primary is no longer %s", primary.address));
}

void Seat::AsSpare(const Seats& seats, bool is_tick) {
  if (is_leaving_) return events_.on_over("");
  if (!IsAbandoned(seats)) {
    abandoned_since_ = absl::InfiniteFuture();
    if (std::exchange(asked_to_join_, seats.primary.id) != seats.primary.id || is_tick)
      SendJoin(seats.primary);
    return;
  }
  abandoned_since_ = std::min(abandoned_since_, desk_.Now());
  const int64_t own = desk_.daemon.newest_checkpoint;
  const int shard = desk_.daemon.shard.index;
  if (own == 0 && seats.checkpoint > 0) {
    return Hesitate(absl::StrFormat(
        "shard %d has no daemon. It had checkpoint %d, and this daemon's folder has none, so it "
        "waits for one whose folder has. To start with nothing, choose another --cluster",
        shard, seats.checkpoint));
  }
  const absl::Duration wait = seats.primary.id == 0 ? kWaitAfterShutdown : kWaitForNewerFolder;
  if (own < seats.checkpoint && desk_.Now() < abandoned_since_ + wait) {
    return Hesitate(absl::StrFormat(
        "shard %d has no daemon. It had checkpoint %d, and this daemon's folder ends at %d, so it "
        "waits %s for the one that has more",
        shard, seats.checkpoint, own, FormatSeconds(wait)));
  }
  desk_.arbiter.Propose({desk_.self, {}, seats.term + 1, own, seats.revision},
                        {seats.primary.id, seats.standby.id});
}

void Seat::Hesitate(std::string why) {
  if (why != hesitation_) Log(LogLevel::kWarning, hesitation_ = std::move(why));
}

void Seat::SendJoin(const Contact& primary) {
  const Courier::Hearing hearing = desk_.courier.Listen(primary);
  if (hearing.silence >= kWorthReporting) {
    Hesitate(absl::StrFormat("this daemon cannot join the primary at %s: %s", primary.address,
                             hearing.why.empty()
                                 ? "that is silent, or cannot reach " + desk_.self.address
                                 : hearing.why));
  }
  if (hearing.is_gone || hearing.silence >= kLongestSilence) return;
  desk_.courier.Send(primary,
                     letter::Join{standby_ != nullptr, !desk_.daemon.options.data_dir.empty(),
                                  desk_.daemon.shard.count, desk_.daemon.newest_checkpoint,
                                  desk_.daemon.folder_id});
}

void Seat::OnJoin(const Contact& from, const letter::Join& join) {
  if (!is_primary() || (partner_ && partner_->contact() == from)) return;
  const auto refuse = [&](std::string why) {
    desk_.courier.Send(from, letter::Refused{std::move(why)});
  };
  if (join.has_begun) return refuse("it has gone on without this daemon");
  if (join.saves == desk_.daemon.options.data_dir.empty())
    return refuse("either both daemons of a shard need a --data-dir, or neither");
  if (join.shard_count != desk_.daemon.shard.count)
    return refuse(absl::StrFormat("its --shard-count is %d", desk_.daemon.shard.count));
  if (join.checkpoint > 0 && !has_taken_over_ && desk_.daemon.newest_checkpoint == 0) {
    return refuse(absl::StrFormat(
        "it began with no checkpoint, and this daemon's folder has number %d. To go on from that, "
        "stop both and start this one first; otherwise empty its folder",
        join.checkpoint));
  }
  // Its checkpoints would be replaced and pruned.
  if (join.checkpoint > 0 && join.folder_id != desk_.daemon.folder_id) {
    return refuse(
        "this daemon's folder has checkpoints that are not copies of the primary's, and may be "
        "another job's. Give it an empty --data-dir");
  }
  if (has_ready_standby() && !IsLost(partner_->contact())) {
    return refuse(absl::StrFormat("it has one at %s, so this daemon waits as a spare",
                                  partner_->contact().address));
  }
  if (partner_ || is_leaving_ || replica_.lineage == 0 || !Partner::CanStart(journal_) ||
      IsLost(from))
    return;
  partner_ = std::make_shared<Partner>(desk_, journal_, from);
  partner_->Start(replica_);
}

void Seat::Receive(const Contact& from, Letter letter) {
  if (const auto* join = std::get_if<letter::Join>(&letter)) return OnJoin(from, *join);
  if (is_primary()) {
    if (partner_ && partner_->contact() == from) partner_->Receive(letter);
  } else if (auto* begins = std::get_if<letter::ImageBegins>(&letter)) {
    if (standby_) return events_.on_over("the primary has begun its image anew");
    hesitation_.clear();
    standby_ = std::make_unique<Standby>(desk_, journal_, replica_, from, std::move(*begins));
  } else if (const auto* refused = std::get_if<letter::Refused>(&letter)) {
    std::string why =
        absl::StrFormat("the primary at %s refuses this standby: %s", from.address, refused->why);
    standby_ ? events_.on_over(why) : Hesitate(std::move(why));
  } else if (!standby_ || standby_->primary() != from) {
    return;
  } else if (std::holds_alternative<letter::HandOver>(letter)) {
    is_asked_to_take_over_ = true;
    Reconsider(/*is_tick=*/false);
  } else {
    standby_->Receive(std::move(letter));
  }
}

void Seat::Advance() {
  if (standby_) standby_->Acknowledge();
  if (!is_primary()) return;
  if (partner_) partner_->Ship();
  if (partner_ && partner_->is_outdated()) return;
  if (is_partner_listed_ || desk_.Now() < view_->lease_ends)
    journal_.Secure(partner_ ? partner_->acknowledged() : journal_.prepared());
}

void Seat::Vacate(bool stops_standby) {
  is_leaving_ = is_vacating_ = true;
  if (stops_standby && partner_) desk_.courier.Send(partner_->contact(), letter::Stop());
}

void Seat::Close() {
  partner_.reset();
  standby_.reset();
}

bool Seat::is_stuck() const {
  if (!is_primary() || desk_.arbiter.status().ok()) return false;
  return has_ready_standby() ? IsLost(partner_->contact()) : desk_.Now() >= view_->lease_ends;
}

std::vector<std::string> Seat::Warnings() const {
  std::vector<std::string> warnings;
  if (!hesitation_.empty()) warnings.push_back(hesitation_);
  const absl::Status etcd = desk_.arbiter.status();
  if (etcd.ok()) return warnings;
  warnings.push_back(absl::StrFormat(
      "%s; %s", etcd.message(),
      is_stuck() ? absl::StrFormat("shard %d has no standby to vouch for it either, and waits",
                                   desk_.daemon.shard.index)
                 : "no daemon can take over until it is back"));
  return warnings;
}

}  // namespace gradpool::failover
