#include "client/attempt.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"
#include "base/text/text.h"
#include "base/threads/clock.h"
#include "wire/frames/gradients.h"
#include "wire/frames/limits.h"
#include "wire/network/channel.h"

namespace gradpool::client {
namespace {

// The server ends a wait and says why. Past the deadline the client listens for that, and for the
// rest of an answer, until the server has been silent for this long.
constexpr absl::Duration kSilenceAfterDeadline = absl::Milliseconds(500);
// Of pipes, which take up to three round trips.
constexpr absl::Duration kLongestOpening = absl::Seconds(3);

// The codes with which gRPC reports a stream that was cut.
bool IsCut(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status) || absl::IsInternal(status) ||
         absl::IsUnknown(status) || absl::IsDeadlineExceeded(status);
}

}  // namespace

absl::StatusOr<std::vector<Answer>> Attempt::Run() {
  const absl::Time now = MonotonicNow();
  const absl::Time limit = now + std::min(kLongestOpening, (progress_.deadline - now) / 2);
  for (size_t index = 0; index < in_flight_.size(); ++index)
    streams_.PreparePipes(index, progress_.parts[index].payload.size(), limit);
  bool is_cut_short = false;
  // Whatever is thrown, the pipes must not go on writing to the buffers of this attempt.
  const absl::Cleanup end_transfers = [&] {
    for (size_t index = 0; index < in_flight_.size(); ++index)
      streams_.pipes(index).End(is_cut_short);
  };
  absl::StatusOr<std::vector<Answer>> answers = SendAndGather();
  is_cut_short = retry_ != Retry::kNo || absl::IsDeadlineExceeded(answers.status());
  return answers;
}

absl::StatusOr<std::vector<Answer>> Attempt::SendAndGather() {
  using enum wire::ClientStreams::Event::Kind;
  absl::Time last_heard = MonotonicNow();
  while (!IsAnswered()) {
    const absl::Time now = MonotonicNow();
    if (now >= progress_.next_check) {
      progress_.next_check = now + kCheckEvery;
      GP_RETURN_IF_ERROR(progress_.watcher.check());
      if (const auto move = streams_.FindMove(now - last_heard); move.kind == kBroken)
        return OnBroken(move);
    }
    const absl::Time give_up = std::max(progress_.deadline, last_heard) + kSilenceAfterDeadline;
    if (now >= give_up) return TimedOut();
    WriteWhatCanGo(now);
    const wire::ClientStreams::Event event =
        streams_.Next(std::min(give_up, progress_.next_check) - now);
    for (size_t index = 0; index < in_flight_.size(); ++index) {
      const LanePipes& pipes = streams_.pipes(index);
      last_heard = std::max(last_heard, pipes.last_received());
      PartInFlight& flying = in_flight_[index];
      if (flying.is_piped && flying.has_room) flying.sent = pipes.sent();
    }
    if (event.kind == kBroken) return OnBroken(event);
    if (event.kind != kMessage) continue;
    last_heard = MonotonicNow();
    GP_RETURN_IF_ERROR(OnFrame(event.stream, event.message, last_heard));
  }
  streams_are_sound_ = true;
  std::vector<Answer> answers;
  for (PartInFlight& flying : in_flight_) {
    if (!flying.sent) break;
    const uint64_t size = flying.body->size();
    most_bytes_ = std::max({most_bytes_, size, *flying.sent});
    answers.push_back(
        {std::move(flying.response), wire::PayloadReader(flying.body->Release(), size)});
  }
  return answers;
}

absl::Status Attempt::OnBroken(const wire::ClientStreams::Event& event) {
  if (IsCut(event.status)) retry_ = Retry::kWhenConnected;
  return WithContext(event.status, progress_.peers[event.stream].name);
}

bool Attempt::IsAnswered() const {
  const PartInFlight& first = in_flight_.front();
  return first.is_answered() &&
         (!first.has_room || std::ranges::all_of(in_flight_, &PartInFlight::is_answered));
}

void Attempt::WriteWhatCanGo(absl::Time now) {
  // No shard is troubled with a call that another could not be told of.
  for (size_t index = 0; !in_flight_.front().sent && index < in_flight_.size(); ++index) {
    if (!streams_.is_writable(index)) return;
  }
  for (size_t index = 0; index < in_flight_.size(); ++index) {
    PartInFlight& flying = in_flight_[index];
    const wire::PayloadWriter& payload = progress_.parts[index].payload;
    if (streams_.is_writable(index) && !flying.sent) {
      WriteHeader(index, now);
    } else if (streams_.is_writable(index) && flying.has_room && !flying.is_piped &&
               *flying.sent < payload.size()) {
      const uint64_t begin = std::exchange(
          *flying.sent, std::min(payload.size(), *flying.sent + progress_.chunk_size));
      streams_.WriteChunk(*payload.Slices(begin, *flying.sent), index);
    }
    // Memory is reserved in the order of the shards, so no two calls can hold what the other needs.
    if (!flying.has_room) return;
  }
}

void Attempt::WriteHeader(size_t index, absl::Time now) {
  Progress::Part& part = progress_.parts[index];
  if (!progress_.last_known_unanswered) progress_.last_known_unanswered = now;
  part.call->set_timeout_seconds(absl::ToDoubleSeconds(progress_.deadline - now));
  part.call->set_silence_seconds(absl::ToDoubleSeconds(now - *progress_.last_known_unanswered));
  part.header.set_chunk_size(progress_.chunk_size);
  part.header.set_payload_size(part.payload.size());
  PartInFlight& flying = in_flight_[index];
  const auto& memory = progress_.peers[index].memory;
  if (memory) {
    flying.shared = std::make_unique<SharedTransfer>(*memory, part.payload,
                                                     part.room.expected_bytes, part.header);
  }
  flying.is_piped = streams_.pipes(index).Begin(part.header, memory && memory->pool());
  const uint64_t bytes = part.payload.size() + wire::UnpackedBytes(part.header.request());
  if (!part.header.extents().empty()) {
    flying.has_room = bytes <= wire::kEagerPayloadBytes;
    flying.sent = part.payload.size();
    return streams_.WriteHeader(part.header, {}, /*is_whole=*/true, index);
  }
  // Shard 0 waits only so long for a part that it has heard nothing of, as of one that rides along.
  const uint64_t most_eager = in_flight_.size() == 1
                                  ? wire::kEagerPayloadBytes
                                  : std::min(wire::kEagerPayloadBytes, progress_.chunk_size);
  flying.has_room = bytes <= most_eager;
  flying.sent = flying.has_room ? part.payload.size() : 0;
  streams_.WriteHeader(part.header, *part.payload.Slices(0, *flying.sent), flying.has_room, index);
}

absl::Status Attempt::OnFrame(size_t index, const grpc::ByteBuffer& bytes, absl::Time now) {
  PartInFlight& flying = in_flight_[index];
  v1::ExchangeResponse frame;
  GP_ASSIGN_OR_RETURN(const wire::Chunk chunk, wire::Chunk::Parse(bytes, frame));
  switch (frame.kind_case()) {
    case v1::ExchangeResponse::kNotice:
      if (index == 0) progress_.last_known_unanswered = now;
      if (!frame.notice().empty()) progress_.watcher.warn(frame.notice());
      return absl::OkStatus();
    case v1::ExchangeResponse::kProceed:
      flying.has_room = flying.sent.has_value();
      if (flying.is_piped) streams_.pipes(index).Send(progress_.parts[index].payload);
      return absl::OkStatus();
    case v1::ExchangeResponse::kFailure:
      // One that comes partway through a response says nothing new of shared memory.
      if (flying.shared && !flying.body) flying.shared->OnAnswer(frame).IgnoreError();
      streams_.OnAnswer(frame);
      GP_RETURN_IF_ERROR(streams_.pipes(index).OnAnswer(frame, nullptr));
      return OnFailure(index, frame.failure());
    case v1::ExchangeResponse::kResponse:
      GP_RETURN_IF_ERROR(OnResponse(index, frame));
      break;
    case v1::ExchangeResponse::KIND_NOT_SET:
      break;
  }
  const bool is_on_stream = flying.body && !streams_.pipes(index).is_receiving();
  return is_on_stream ? flying.body->Append(chunk) : absl::OkStatus();
}

absl::Status Attempt::OnResponse(size_t index, v1::ExchangeResponse& frame) {
  PartInFlight& flying = in_flight_[index];
  streams_.OnAnswer(frame);
  std::shared_ptr<std::byte> inbox;
  if (flying.shared) {
    GP_ASSIGN_OR_RETURN(inbox, flying.shared->OnAnswer(frame));
  }
  flying.response = std::move(*frame.mutable_response());
  const uint64_t size = frame.payload_size();
  if (inbox) {
    flying.body.emplace(std::move(inbox), size).NoteFilled(size);
  } else if (auto room = RoomForResult(progress_.parts[index].room.own.get(), size)) {
    flying.body.emplace(std::move(room), size);
  } else {
    GP_ASSIGN_OR_RETURN(flying.body, wire::PayloadBuffer::Allocate(size));
  }
  return streams_.pipes(index).OnAnswer(frame, &*flying.body);
}

absl::Status Attempt::OnFailure(size_t index, const v1::Failure& failure) {
  const PartInFlight& flying = in_flight_[index];
  const absl::Status status = {static_cast<absl::StatusCode>(std::max(failure.code(), 1)),
                               failure.message()};
  if (absl::IsOutOfRange(status)) {
    retry_ = Retry::kWhenConnected;
    return WithContext(progress_.peers[index].channel->Explain(status),
                       progress_.peers[index].name);
  }
  if (failure.retry()) retry_ = absl::IsUnavailable(status) ? Retry::kWhenReady : Retry::kAtOnce;
  // Cancelling the other streams is what frees the other parts.
  streams_are_sound_ = in_flight_.size() == 1 &&
                       (!flying.has_room || flying.sent == progress_.parts[0].payload.size());
  return index == 0 ? status : WithContext(status, progress_.peers[index].name);
}

absl::Status Attempt::TimedOut() const {
  size_t index =
      std::ranges::find_if_not(in_flight_, &PartInFlight::is_answered) - in_flight_.begin();
  std::string missing = "has not answered";
  if (!in_flight_.front().sent) {
    missing = "has not accepted a connection";
    while (index + 1 < in_flight_.size() && streams_.is_writable(index)) ++index;
  }
  const PartInFlight& flying = in_flight_[index];
  const uint64_t size = progress_.parts[index].payload.size();
  if (flying.has_room && *flying.sent < size) {
    missing = absl::StrFormat("has taken %s of %s", FormatBytes(*flying.sent), FormatBytes(size));
  }
  if (flying.body) {
    missing = absl::StrFormat("has sent %s of %s", FormatBytes(flying.body->filled()),
                              FormatBytes(flying.body->size()));
  }
  return Failure(absl::StatusCode::kDeadlineExceeded, "timed out after %s: %s %s",
                 FormatSeconds(progress_.watcher.timeout), progress_.peers[index].name, missing);
}

}  // namespace gradpool::client
