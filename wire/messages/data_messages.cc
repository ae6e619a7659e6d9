#include "wire/messages/messages.h"

namespace gradpool::wire {
namespace {

template <typename Message>
using Repeated = google::protobuf::RepeatedPtrField<Message>;

void EncodeDataset(const Dataset& dataset, v1::Dataset& message) {
  message.set_size(dataset.size);
  message.set_batch_size(dataset.batch_size);
  message.set_shuffle(dataset.shuffle);
  message.set_seed(dataset.seed);
  message.set_drop_last(dataset.drop_last);
  message.set_is_stream(dataset.is_stream);
}

Dataset DecodeDataset(const v1::Dataset& message) {
  return {message.size(), message.batch_size(), message.shuffle(),
          message.seed(), message.drop_last(),  message.is_stream()};
}

void EncodeAll(const std::vector<Interval>& intervals, Repeated<v1::Interval>& messages) {
  for (const Interval& interval : intervals) {
    v1::Interval& message = *messages.Add();
    message.set_begin(interval.begin);
    message.set_end(interval.end);
  }
}

std::vector<Interval> DecodeAll(const Repeated<v1::Interval>& messages) {
  std::vector<Interval> intervals;
  for (const v1::Interval& message : messages)
    intervals.push_back({message.begin(), message.end()});
  return intervals;
}

void EncodeAll(const std::vector<Span>& spans, Repeated<v1::Span>& messages) {
  for (const Span& span : spans) {
    v1::Span& message = *messages.Add();
    message.set_epoch(span.epoch);
    message.set_begin(span.begin);
    message.set_end(span.end);
  }
}

std::vector<Span> DecodeAll(const Repeated<v1::Span>& messages) {
  std::vector<Span> spans;
  for (const v1::Span& span : messages) spans.push_back({span.epoch(), span.begin(), span.end()});
  return spans;
}

}  // namespace

void Encode(const DataState& state, v1::DataState& message) {
  EncodeDataset(state.dataset, *message.mutable_dataset());
  EncodeAll(state.epochs, *message.mutable_epochs());
  EncodeAll(state.lacking, *message.mutable_lacking());
  message.set_finished_at(state.finished_at);
}

DataState Decode(const v1::DataState& message) {
  return {DecodeDataset(message.dataset()), DecodeAll(message.epochs()),
          DecodeAll(message.lacking()), message.finished_at()};
}

void Encode(const EpochCount& count, v1::EpochCount& message) {
  message.set_finished(count.finished);
  message.set_step(count.step);
  message.set_unfinished(count.unfinished);
  message.set_lacking(count.lacking);
}

EpochCount Decode(const v1::EpochCount& message) {
  return {message.finished(), message.step(), message.unfinished(), message.lacking()};
}

void Encode(const BatchRequest& request, v1::BatchRequest& message) {
  EncodeDataset(request.dataset, *message.mutable_dataset());
  message.set_epoch(request.epoch);
  EncodeAll(request.epochs, *message.mutable_epochs());
  EncodeAll(request.trained, *message.mutable_trained());
  EncodeAll(request.kept, *message.mutable_kept());
  EncodeAll(request.queued, *message.mutable_queued());
  EncodeAll(request.absent, *message.mutable_absent());
  message.set_wanted(request.wanted);
  message.set_only_trained(request.only_trained);
}

BatchRequest Decode(const v1::BatchRequest& message) {
  return {DecodeDataset(message.dataset()), message.epoch(),           DecodeAll(message.epochs()),
          DecodeAll(message.trained()),     DecodeAll(message.kept()), DecodeAll(message.queued()),
          DecodeAll(message.absent()),      message.wanted(),          message.only_trained()};
}

void Encode(const BatchGrant& grant, v1::BatchGrant& message) {
  EncodeAll(grant.queued, *message.mutable_queued());
  EncodeAll(grant.epochs, *message.mutable_epochs());
  message.set_is_last(grant.is_last);
}

BatchGrant Decode(const v1::BatchGrant& message) {
  return {DecodeAll(message.queued()), DecodeAll(message.epochs()), message.is_last()};
}

}  // namespace gradpool::wire
