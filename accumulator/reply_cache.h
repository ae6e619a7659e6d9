// What makes a retried call have the effect of one call.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "base/members.h"
#include "base/status.h"
#include "base/text/text.h"

namespace gradpool {

// Names one attempt of a call. A client that hears nothing cannot tell a lost request from a lost
// answer, so it sends the call again with the same lane and sequence.
struct CallId {
  bool is_protected() const { return lane != 0 && is_remembered; }

  uint64_t lane = 0;          // Random. 0 gives up the protection.
  uint64_t sequence = 0;      // Rises with each call on the lane.
  uint32_t attempt = 0;       // Rises each time that the call is sent.
  absl::Duration silence;     // How long ago the caller last knew this call to be unanswered.
  bool is_remembered = true;  // False for a method that may simply be repeated.
};

inline constexpr absl::Duration kReplyRetention = absl::Minutes(5);
inline constexpr size_t kMaxLanes = size_t{1} << 18;

// The latest reply on each lane. That is enough, since a lane makes one call at a time. An attempt
// may linger in the network and arrive after its successor, and is then refused. So is a retry from
// so long ago that its reply may have been swept away: nothing is ever done twice in silence.
//
// Not thread-safe: look up, decide and remember under one lock.
template <typename Reply>
class ReplyCache {
 public:
  ReplyCache() = default;
  explicit ReplyCache(absl::Time now) : created_(now), next_sweep_(now + kReplyRetention) {}

  // The reply that this call has had, or null if it is yet to be decided. Fails for a call that a
  // later one has overtaken, and for one whose reply may have been forgotten.
  absl::StatusOr<const Reply*> Find(const CallId& call, absl::Time now) {
    if (!call.is_protected()) return nullptr;
    if (now >= next_sweep_) Sweep(now);
    const auto found = entries_.find(call.lane);
    if (found == entries_.end()) return Unknown(call, now);
    Entry& entry = found->second;
    if (std::tie(call.sequence, call.attempt) < std::tie(entry.sequence, entry.attempt)) {
      return absl::AbortedError("a later call on the same lane has superseded this one");
    }
    if (call.sequence > entry.sequence) return nullptr;
    entry.attempt = call.attempt;
    return entry.reply ? &*entry.reply : nullptr;
  }

  // Keeps `reply` until kReplyRetention after `from`. With no reply, the call may be made again,
  // though not by an earlier attempt.
  void Remember(const CallId& call, std::optional<Reply> reply, absl::Time from) {
    if (!call.is_protected()) return;
    Entry& entry = entries_[call.lane];
    if (call.sequence < entry.sequence) return;
    entry = {call.sequence, call.attempt, std::move(reply), from + kReplyRetention};
  }

  // A caller that waits may retry however long it has waited, so its reply is kept from Pin until
  // kReplyRetention after the matching Unpin. Each attempt that waits has a pin of its own.
  void Pin(const CallId& call) {
    if (Entry* entry = EntryOf(call)) ++entry->pins;
  }
  void Unpin(const CallId& call, absl::Time now) {
    if (Entry* entry = EntryOf(call)) {
      --entry->pins;
      entry->expires = now + kReplyRetention;
    }
  }

  // Returns what `decide()` returned when this call was first made. Reply must hold a Status.
  template <typename Decide>
  Reply Once(const CallId& call, absl::Time now, Decide decide) {
    GP_ASSIGN_OR_RETURN(const Reply* earlier, Find(call, now));
    if (earlier != nullptr) return *earlier;
    Reply reply = decide();
    Remember(call, std::optional<Reply>(std::in_place, reply), now);
    return reply;
  }

  // For a cache that was filled by another daemon's clock. Every reply is kept anew from `now`.
  void Inherit(absl::Time now) {
    created_ = now - kReplyRetention;
    next_sweep_ = now + kReplyRetention;
    for (auto& [lane, entry] : entries_) entry.expires = now + kReplyRetention;
  }

  // In no order.
  std::vector<Reply> replies() const {
    std::vector<Reply> all;
    for (const auto& [lane, entry] : entries_) {
      if (entry.reply) all.push_back(*entry.reply);
    }
    return all;
  }

  size_t size() const { return entries_.size(); }

  GP_MEMBERS(created, next_sweep, entries)

 private:
  struct Entry {
    uint64_t sequence = 0;
    uint32_t attempt = 0;
    std::optional<Reply> reply;
    absl::Time expires;
    int64_t pins = 0;
    GP_MEMBERS(sequence, attempt, reply, expires, pins)
  };

  Entry* EntryOf(const CallId& call) {
    const auto found = entries_.find(call.lane);
    if (found == entries_.end() || found->second.sequence != call.sequence) return nullptr;
    return &found->second;
  }

  absl::StatusOr<const Reply*> Unknown(const CallId& call, absl::Time now) const {
    if (std::min(call.silence, now - created_) >= kReplyRetention) {
      return Failure(absl::StatusCode::kDataLoss,
                     "this call was out of touch for %s and replies are kept for %s, so it cannot "
                     "be told whether it took effect",
                     FormatSeconds(call.silence), FormatSeconds(kReplyRetention));
    }
    if (entries_.size() >= kMaxLanes) {
      return Failure(
          absl::StatusCode::kResourceExhausted,
          "%d lanes were used within %s, which is the limit; reuse a lane for many calls",
          kMaxLanes, FormatSeconds(kReplyRetention));
    }
    return nullptr;
  }

  void Sweep(absl::Time now) {
    absl::erase_if(entries_, [&](const auto& entry) {
      return entry.second.pins == 0 && entry.second.expires <= now;
    });
    next_sweep_ = now + kReplyRetention / 4;
  }

  absl::Time created_;
  absl::Time next_sweep_;
  absl::flat_hash_map<uint64_t, Entry> entries_;
};

}  // namespace gradpool
