// Specs, states and descriptions to and from their messages. Decoding checks only what the C++
// types cannot hold, such as an unknown enum; spec/validation.h checks the rest.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "gradpool/results.h"
#include "gradpool/spec.h"
#include "gradpool/v1/calls.pb.h"
#include "spec/dataset.h"
#include "wire/frames/payload.h"

namespace gradpool::wire {

template <typename Value>
void Encode(const std::map<std::string, Value>& values, MessageMap<Value>& message) {
  for (const auto& [name, value] : values) message[name] = value;
}

template <typename Value>
std::map<std::string, Value> Decode(const MessageMap<Value>& message) {
  return {message.begin(), message.end()};
}

void Encode(const HyperparametersByGroup& values, MessageMap<v1::Hyperparameters>& message);
HyperparametersByGroup Decode(const MessageMap<v1::Hyperparameters>& message);

void Encode(const AccumulatorSpec& spec, bool sparse, v1::AccumulatorSpec& message);
absl::StatusOr<AccumulatorSpec> Decode(const v1::AccumulatorSpec& message);

void Encode(const Settings& settings, v1::Settings& message);
absl::StatusOr<Settings> Decode(const v1::Settings& message);

void Encode(const Table& table, v1::Table& message);
absl::StatusOr<Table> Decode(const v1::Table& message);

// With no payload, the variables are outlines.
void Encode(const ModelSpec& spec, PayloadWriter* payload, v1::ModelSpec& message);
absl::StatusOr<ModelSpec> Decode(const v1::ModelSpec& message, PayloadReader* payload);

void Encode(const Form& form, v1::Form& message);
Form Decode(const v1::Form& message);

void Encode(const Extra& extra, v1::Extra& message);
Extra Decode(const v1::Extra& message);

void Encode(const Bookmark& bookmark, v1::Bookmark& message);
Bookmark Decode(const v1::Bookmark& message);

void Encode(const News& news, v1::News& message);
News Decode(const v1::News& message);

void Encode(const DataState& state, v1::DataState& message);
DataState Decode(const v1::DataState& message);

void Encode(const EpochCount& count, v1::EpochCount& message);
EpochCount Decode(const v1::EpochCount& message);

void Encode(const BatchRequest& request, v1::BatchRequest& message);
BatchRequest Decode(const v1::BatchRequest& message);

void Encode(const BatchGrant& grant, v1::BatchGrant& message);
BatchGrant Decode(const v1::BatchGrant& message);

// For maps of any of the above.
template <typename Value, typename Message>
void EncodeEach(const std::map<std::string, Value>& values, MessageMap<Message>& message) {
  for (const auto& [name, value] : values) Encode(value, message[name]);
}

template <typename Message>
auto DecodeEach(const MessageMap<Message>& message) {
  std::map<std::string, decltype(Decode(std::declval<const Message&>()))> values;
  for (const auto& [name, value] : message) values.emplace(name, Decode(value));
  return values;
}

void Encode(const StepSummary& summary, v1::StepSummary& message);
StepSummary Decode(const v1::StepSummary& message);

void Encode(const TableRows& rows, PayloadWriter& payload, v1::TableRows& message);
absl::StatusOr<TableRows> Decode(const v1::TableRows& message, PayloadReader& payload);

using OptimizerStates = std::map<std::string, NamedTensors>;  // By variable.
void Encode(const OptimizerStates& states, PayloadWriter& payload,
            MessageMap<v1::OptimizerState>& message);
absl::StatusOr<OptimizerStates> Decode(const MessageMap<v1::OptimizerState>& message,
                                       PayloadReader& payload);

void Encode(const ModelState& state, PayloadWriter& payload, v1::ModelState& message);
absl::StatusOr<ModelState> Decode(const v1::ModelState& message, PayloadReader& payload);

void Encode(const AccumulatorInfo& info, v1::AccumulatorInfo& message);
absl::StatusOr<AccumulatorInfo> Decode(const v1::AccumulatorInfo& message);

void Encode(const ModelInfo& info, v1::ModelInfo& message);
absl::StatusOr<ModelInfo> Decode(const v1::ModelInfo& message);

std::optional<StandbyInfo> DecodeStandby(const v1::ShardSeats& seats);

void Encode(const CheckpointInfo& info, v1::CheckpointInfo& message);
CheckpointInfo Decode(const v1::CheckpointInfo& message);

}  // namespace gradpool::wire
