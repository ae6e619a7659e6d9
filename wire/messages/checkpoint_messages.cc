#include "wire/messages/messages.h"

namespace gradpool::wire {

void Encode(const CheckpointInfo& info, v1::CheckpointInfo& message) {
  message.set_number(info.number);
  message.set_tag(info.tag);
  message.set_age_seconds(absl::ToDoubleSeconds(info.age));
  Encode(info.steps, *message.mutable_steps());
  message.mutable_diverging()->Assign(info.diverging.begin(), info.diverging.end());
  message.set_bytes(info.bytes);
}

CheckpointInfo Decode(const v1::CheckpointInfo& message) {
  return {message.number(),
          message.tag(),
          absl::Seconds(message.age_seconds()),
          Decode(message.steps()),
          {message.diverging().begin(), message.diverging().end()},
          message.bytes()};
}

}  // namespace gradpool::wire
