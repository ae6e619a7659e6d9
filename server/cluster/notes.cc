#include "server/cluster/notes.h"

#include <string>

#include "wire/messages/messages.h"

namespace gradpool::cluster {

AttemptId AttemptOf(const CallId& call) { return {call.lane, call.sequence, call.attempt}; }

AttemptId AttemptOf(const v1::Note& note) { return {note.lane(), note.sequence(), note.attempt()}; }

v1::Note NoteAbout(const AttemptId& attempt, uint64_t model) {
  v1::Note note;
  note.set_lane(std::get<0>(attempt));
  note.set_sequence(std::get<1>(attempt));
  note.set_attempt(std::get<2>(attempt));
  note.set_model(model);
  return note;
}

void Encode(const absl::Status& status, v1::Outcome& outcome) {
  outcome.set_code(static_cast<int>(status.code()));
  outcome.set_message(std::string(status.message()));
}

absl::Status Decode(const v1::Outcome& outcome) {
  return {static_cast<absl::StatusCode>(outcome.code()), outcome.message()};
}

void Encode(const Findings& found, v1::Receipt& receipt) {
  Encode(found.refusal, *receipt.mutable_outcome());
  receipt.set_squares(found.size.squares);
  receipt.set_overflow(found.size.overflow);
  receipt.set_overflow_unless_clipped(found.size.overflow_unless_clipped);
}

Findings Decode(const v1::Receipt& receipt) {
  return {.refusal = Decode(receipt.outcome()),
          .size = {receipt.squares(), receipt.overflow(), receipt.overflow_unless_clipped()}};
}

void Encode(const Order& order, v1::Order& message) {
  message.set_kind(static_cast<int>(order.kind));
  message.set_incarnation(order.incarnation);
  message.set_discount(order.discount);
  message.mutable_outdated()->Assign(order.outdated.begin(), order.outdated.end());
  message.set_count(order.count);
  message.set_step(order.update.step);
  wire::Encode(order.update.hyperparameters, *message.mutable_hyperparameters());
  message.set_changes(static_cast<int>(order.update.changes));
  if (order.update.max_norm) message.set_max_norm(*order.update.max_norm);
  message.set_date(order.date);
  wire::EncodeEach(order.tables, *message.mutable_tables());
}

Order Decode(const v1::Order& message) {
  std::map<std::string, Table> tables;
  for (const auto& [name, encoded] : message.tables()) {
    if (const absl::StatusOr<Table> table = wire::Decode(encoded); table.ok())
      tables[name] = *table;
  }
  return {.kind = static_cast<Order::Kind>(message.kind()),
          .incarnation = message.incarnation(),
          .discount = message.discount(),
          .outdated = {message.outdated().begin(), message.outdated().end()},
          .count = message.count(),
          .update = {message.step(), wire::Decode(message.hyperparameters()),
                     message.has_max_norm() ? std::optional(message.max_norm()) : std::nullopt,
                     static_cast<ChangesWanted>(message.changes())},
          .date = message.date(),
          .tables = std::move(tables)};
}

}  // namespace gradpool::cluster
