// Letters to and from bytes. These are never stored.
#pragma once

#include <string>

#include "model/log/coordinator.h"
#include "server/failover/letters.h"
#include "wire/frames/payload.h"

namespace gradpool::failover {

// The tensors' elements are not copied, and must not change while it lives.
struct Parcel {
  uint64_t size() const { return text.size() + payload.size(); }

  std::string text;
  wire::PayloadWriter payload;
};

Parcel Pack(const Letter& letter);
// The letter's tensors are views of the payload.
absl::StatusOr<Letter> Unpack(const std::string& text, wire::PayloadReader payload);

std::string Pack(const Coordinator& coordinator);
// `into` has the spec and the limit on workers that the packed one had.
absl::Status Unpack(const std::string& text, Coordinator& into);

}  // namespace gradpool::failover
