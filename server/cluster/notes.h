// What both ends of the shard protocol share.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>

#include "absl/status/status.h"
#include "accumulator/reply_cache.h"
#include "gradpool/v1/cluster.pb.h"

namespace gradpool::cluster {

// One attempt of a split call.
using Ticket = std::tuple<uint64_t, uint64_t, uint32_t>;

inline Ticket TicketOf(const CallId& call) { return {call.lane, call.sequence, call.attempt}; }

inline Ticket TicketOf(const v1::Note& note) {
  return {note.ticket().lane(), note.ticket().sequence(), note.ticket().attempt()};
}

inline v1::Note NoteAbout(const Ticket& ticket, uint64_t model = 0) {
  v1::Note note;
  note.mutable_ticket()->set_lane(std::get<0>(ticket));
  note.mutable_ticket()->set_sequence(std::get<1>(ticket));
  note.mutable_ticket()->set_attempt(std::get<2>(ticket));
  note.set_model(model);
  return note;
}

inline void Encode(const absl::Status& status, v1::Outcome& outcome) {
  outcome.set_code(static_cast<int>(status.code()));
  outcome.set_message(std::string(status.message()));
}

inline absl::Status Decode(const v1::Outcome& outcome) {
  return {static_cast<absl::StatusCode>(outcome.code()), outcome.message()};
}

}  // namespace gradpool::cluster
