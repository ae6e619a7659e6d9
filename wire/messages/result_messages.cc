#include "base/status.h"
#include "wire/messages/messages.h"

namespace gradpool::wire {

void Encode(const StepSummary& summary, v1::StepSummary& message) {
  message.set_count(summary.count);
  message.set_weight(summary.weight);
  message.set_grad_norm(summary.grad_norm);
  Encode(summary.metrics, *message.mutable_metrics());
}

StepSummary Decode(const v1::StepSummary& message) {
  return {message.count(), message.weight(), message.grad_norm(), Decode(message.metrics())};
}

void Encode(const Extra& extra, v1::Extra& message) {
  if (extra.form) Encode(*extra.form, *message.mutable_form());
  message.set_kind(extra.kind);
  message.set_data(extra.data);
}

Extra Decode(const v1::Extra& message) {
  return {message.has_form() ? std::optional(Decode(message.form())) : std::nullopt, message.kind(),
          message.data()};
}

void Encode(const Bookmark& bookmark, v1::Bookmark& message) {
  message.set_incarnation(bookmark.incarnation);
  message.set_step(bookmark.step);
  message.set_revision(bookmark.revision);
}

Bookmark Decode(const v1::Bookmark& message) {
  return {message.incarnation(), message.step(), message.revision()};
}

void Encode(const News& news, v1::News& message) {
  message.set_revision(news.revision);
  Encode(news.hyperparameters, *message.mutable_hyperparameters());
  Encode(news.set_at, *message.mutable_set_at());
  message.mutable_edited()->Assign(news.edited.begin(), news.edited.end());
  EncodeEach(news.extras, *message.mutable_extras());
  EncodeEach(news.epochs, *message.mutable_epochs());
}

News Decode(const v1::News& message) {
  return {message.revision(),           Decode(message.hyperparameters()),
          Decode(message.set_at()),     {message.edited().begin(), message.edited().end()},
          DecodeEach(message.extras()), DecodeEach(message.epochs())};
}

void Encode(const TableRows& rows, PayloadWriter& payload, v1::TableRows& message) {
  payload.Put(rows.ids, *message.mutable_ids());
  payload.Put(rows.values, *message.mutable_values());
  payload.Put(rows.state, *message.mutable_state());
}

absl::StatusOr<TableRows> Decode(const v1::TableRows& message, PayloadReader& payload) {
  TableRows rows;
  GP_ASSIGN_OR_RETURN(rows.ids, payload.Get(message.ids()));
  GP_ASSIGN_OR_RETURN(rows.values, payload.Get(message.values()));
  GP_ASSIGN_OR_RETURN(rows.state, payload.Get(message.state()));
  return rows;
}

void Encode(const OptimizerStates& states, PayloadWriter& payload,
            MessageMap<v1::OptimizerState>& message) {
  for (const auto& [name, tensors] : states) payload.Put(tensors, *message[name].mutable_tensors());
}

absl::StatusOr<OptimizerStates> Decode(const MessageMap<v1::OptimizerState>& message,
                                       PayloadReader& payload) {
  OptimizerStates states;
  for (const auto& [name, own] : message) {
    GP_ASSIGN_OR_RETURN(states[name], payload.Get(own.tensors()));
  }
  return states;
}

void Encode(const ModelState& state, PayloadWriter& payload, v1::ModelState& message) {
  message.set_step(state.step);
  payload.Put(state.variables, *message.mutable_variables());
  Encode(state.optimizer_state, payload, *message.mutable_optimizer_state());
  for (const auto& [name, rows] : state.tables) {
    Encode(rows, payload, (*message.mutable_tables())[name]);
  }
  Encode(state.hyperparameters, *message.mutable_hyperparameters());
  EncodeEach(state.data, *message.mutable_data());
  Encode(state.claims, *message.mutable_claims());
  EncodeEach(state.extras, *message.mutable_extras());
}

absl::StatusOr<ModelState> Decode(const v1::ModelState& message, PayloadReader& payload) {
  ModelState state = {.step = message.step(),
                      .hyperparameters = Decode(message.hyperparameters()),
                      .data = DecodeEach(message.data()),
                      .claims = Decode(message.claims()),
                      .extras = DecodeEach(message.extras())};
  GP_ASSIGN_OR_RETURN(state.variables, payload.Get(message.variables()));
  GP_ASSIGN_OR_RETURN(state.optimizer_state, Decode(message.optimizer_state(), payload));
  for (const auto& [name, rows] : message.tables()) {
    GP_ASSIGN_OR_RETURN(state.tables[name], Decode(rows, payload));
  }
  return state;
}

void Encode(const AccumulatorInfo& info, v1::AccumulatorInfo& message) {
  message.set_name(info.name);
  Encode(info.spec, info.sparse, *message.mutable_spec());
  message.set_global_step(info.global_step);
  message.set_num_accumulated(info.num_accumulated);
  message.set_num_waiting(info.num_waiting);
  message.set_accepted(info.accepted);
  message.set_stale(info.stale);
}

absl::StatusOr<AccumulatorInfo> Decode(const v1::AccumulatorInfo& message) {
  GP_ASSIGN_OR_RETURN(AccumulatorSpec spec, Decode(message.spec()));
  return AccumulatorInfo{.name = message.name(),
                         .sparse = message.spec().sparse(),
                         .spec = std::move(spec),
                         .global_step = message.global_step(),
                         .num_accumulated = message.num_accumulated(),
                         .num_waiting = message.num_waiting(),
                         .accepted = message.accepted(),
                         .stale = message.stale()};
}

void Encode(const ModelInfo& info, v1::ModelInfo& message) {
  message.set_name(info.name);
  Encode(info.spec, nullptr, *message.mutable_spec());
  message.set_step(info.step);
  message.set_num_accumulated(info.num_accumulated);
  message.set_num_waiting(info.num_waiting);
  message.set_accepted(info.accepted);
  message.set_stale(info.stale);
  message.set_waiting_for(info.waiting_for);
  message.mutable_warnings()->Assign(info.warnings.begin(), info.warnings.end());
  for (const WorkerInfo& worker : info.workers) {
    v1::WorkerInfo& encoded = *message.add_workers();
    encoded.set_name(worker.name);
    encoded.set_holds_lease(worker.holds_lease);
    encoded.set_pushed(worker.pushed);
    encoded.set_accepted(worker.accepted);
    encoded.set_stale(worker.stale);
    encoded.set_last_heard_seconds(absl::ToDoubleSeconds(worker.last_heard));
    encoded.set_lateness_seconds(absl::ToDoubleSeconds(worker.lateness));
    encoded.set_outlying(worker.outlying);
    encoded.set_overflowing(worker.overflowing);
  }
  Encode(info.table_rows, *message.mutable_table_rows());
  message.set_steps_per_second(info.steps_per_second);
  message.set_memory(info.memory);
  message.set_diverging(info.diverging);
  EncodeEach(info.epochs, *message.mutable_epochs());
}

absl::StatusOr<ModelInfo> Decode(const v1::ModelInfo& message) {
  ModelInfo info = {.name = message.name(),
                    .step = message.step(),
                    .num_accumulated = message.num_accumulated(),
                    .num_waiting = message.num_waiting(),
                    .accepted = message.accepted(),
                    .stale = message.stale(),
                    .waiting_for = message.waiting_for(),
                    .warnings = {message.warnings().begin(), message.warnings().end()},
                    .table_rows = Decode(message.table_rows()),
                    .steps_per_second = message.steps_per_second(),
                    .memory = message.memory(),
                    .epochs = DecodeEach(message.epochs()),
                    .diverging = message.diverging()};
  GP_ASSIGN_OR_RETURN(info.spec, Decode(message.spec(), nullptr));
  for (const v1::WorkerInfo& worker : message.workers()) {
    info.workers.push_back({worker.name(), worker.holds_lease(), worker.pushed(), worker.accepted(),
                            worker.stale(), absl::Seconds(worker.last_heard_seconds()),
                            absl::Seconds(worker.lateness_seconds()), worker.outlying(),
                            worker.overflowing()});
  }
  return info;
}

std::optional<StandbyInfo> DecodeStandby(const v1::ShardSeats& seats) {
  if (seats.standby().empty()) return std::nullopt;
  return StandbyInfo{seats.standby(), seats.standby_is_ready()};
}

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
