// A push onto the wire, and its answer back.
#pragma once

#include <cmath>
#include <memory>
#include <vector>

#include "client/connection.h"
#include "gradpool/model.h"
#include "wire/messages/messages.h"

namespace gradpool::client {

struct Outgoing {
  const NamedGradients& gradients;
  int64_t local_step;
  const PushOptions& options;
  bool is_step;                  // It also waits for the step, and reads it.
  const Stash* stash = nullptr;  // Batches to name besides the hand's.
  v1::Changes changes = v1::CHANGES_UNSPECIFIED;
};

// As Model::TakeHand.
std::shared_ptr<Hand> TakeHand(const Handle& handle);
// The handle's loaders forget the batches that they have not handed out, which others may now have.
void DropQueues(const Handle& handle);

absl::StatusOr<std::vector<Answer>> SendPush(Handle& handle, const Outgoing& push);
// As Model::Deposit.
absl::StatusOr<uint64_t> SendDeposit(Handle& handle, const NamedGradients& gradients,
                                     const CallOptions& options);
// These two also tell the handle, and the user, what the answers have for them.
Verdict DecodeVerdict(Handle& handle, const std::vector<Answer>& answers);
absl::StatusOr<Snapshot> DecodeSnapshot(Handle& handle, std::vector<Answer>& answers);
// For a Step that asked for changes: what to add to some variables. No value if the step has none.
absl::StatusOr<std::optional<NamedTensors>> DecodeChanges(const Handle& handle,
                                                          std::vector<Answer>& answers);

// `get(const v1::AnyResponse&)` finds the response that has a `summary`.
template <typename Get>
StepSummary DecodeSummary(const std::vector<Answer>& answers, Get get) {
  StepSummary summary = wire::Decode(get(answers.front().message).summary());
  for (size_t shard = 1; shard < answers.size(); ++shard) {
    summary.grad_norm =
        std::hypot(summary.grad_norm, get(answers[shard].message).summary().grad_norm());
  }
  return summary;
}

template <typename Message>
void EncodeNames(const std::optional<std::vector<std::string>>& names, Message& message) {
  message.set_as_list(true);
  message.set_only_named(names.has_value());
  if (names) message.mutable_names()->Assign(names->begin(), names->end());
}

v1::DataType RoundTo(const Handle& handle);

// For the variables that a pull or a step asks for, by default all.
ResultRoom RoomFor(const Handle& handle, const std::optional<std::vector<std::string>>& names,
                   bool is_rounded);

struct Reported {
  bool is_enough = false;
  BatchGrants batches;
};
// As the wire's Report. The hand's batches are said to be kept.
absl::StatusOr<Reported> Report(Handle& handle, const Bookmark& computed_at, double weight,
                                const Hand& hand, const CallOptions& options);

}  // namespace gradpool::client
