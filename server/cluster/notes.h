// What both ends of the shard protocol share.
#pragma once

#include <cstdint>
#include <tuple>

#include "absl/status/status.h"
#include "gradpool/v1/cluster.pb.h"
#include "model/engine/order.h"

namespace gradpool::cluster {

// The lane, the sequence and the attempt, which all parts of one attempt of a split call share.
using AttemptId = std::tuple<uint64_t, uint64_t, uint32_t>;

AttemptId AttemptOf(const CallId& call);
AttemptId AttemptOf(const v1::Note& note);
v1::Note NoteAbout(const AttemptId& attempt, uint64_t model = 0);

void Encode(const absl::Status& status, v1::Outcome& outcome);
absl::Status Decode(const v1::Outcome& outcome);

void Encode(const Findings& found, v1::Receipt& receipt);
Findings Decode(const v1::Receipt& receipt);

// Without its call, which the note names.
void Encode(const Order& order, v1::Order& message);
Order Decode(const v1::Order& message);

}  // namespace gradpool::cluster
