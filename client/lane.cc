#include "client/lane.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/clock.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "client/pipe.h"
#include "wire/any_request.h"
#include "wire/channel.h"
#include "wire/frame.h"
#include "wire/limits.h"

namespace gradpool::client {
namespace {

constexpr absl::Duration kCheckEvery = absl::Milliseconds(100);
// The server ends a wait and says why. Past the deadline the client listens for that, and for the
// rest of an answer, until the server has been silent for this long.
constexpr absl::Duration kSilenceAfterDeadline = absl::Milliseconds(500);
constexpr absl::Duration kFirstBackoff = absl::Milliseconds(5);
// The server sees progress only in whole chunks. An attempt that took longer than this may have
// been cut off for a link too slow for them, so the next uses smaller ones.
constexpr absl::Duration kSlowAttempt = absl::Milliseconds(100);
constexpr absl::Duration kWarnEvery = absl::Seconds(30);

// The codes with which gRPC reports a stream that was cut.
bool IsCut(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status) || absl::IsInternal(status) ||
         absl::IsUnknown(status) || absl::IsDeadlineExceeded(status);
}

// One call, over all its attempts.
struct Progress {
  v1::ExchangeRequest header;
  v1::Call& call;
  const wire::PayloadWriter& payload;
  const Watcher& watcher;
  absl::Time deadline;
  absl::Time next_check;
  std::optional<absl::Time> last_known_unanswered;

  absl::Status Check(absl::Time now) {
    if (now < next_check) return absl::OkStatus();
    next_check = now + kCheckEvery;
    return watcher.check();
  }
};

// Sends a call down one pipe, and gathers its answer.
class Attempt {
 public:
  enum class Retry { kNo, kAtOnce, kWhenConnected };

  Attempt(Pipe& pipe, Progress& progress) : pipe_(pipe), progress_(progress) {}

  absl::StatusOr<Answer> Run() {
    absl::Time last_heard = MonotonicNow();
    while (!body_ || !body_->is_whole()) {
      const absl::Time now = MonotonicNow();
      GP_RETURN_IF_ERROR(progress_.Check(now));
      const absl::Time give_up = std::max(progress_.deadline, last_heard) + kSilenceAfterDeadline;
      if (now >= give_up) return TimedOut();
      if (pipe_.is_writable()) WriteNext(now);
      const Pipe::Event event = pipe_.Next(std::min(give_up, progress_.next_check) - now);
      if (event == Pipe::Event::kBroken) {
        if (IsCut(pipe_.status())) retry_ = Retry::kWhenConnected;
        return WithContext(pipe_.status(), "the server at " + progress_.watcher.address);
      }
      if (event != Pipe::Event::kMessage) continue;
      last_heard = MonotonicNow();
      GP_RETURN_IF_ERROR(OnFrame(pipe_.TakeMessage(), last_heard));
    }
    pipe_is_sound_ = true;
    const uint64_t size = body_->size();
    return Answer{std::move(response_), wire::PayloadReader(body_->Release(), size)};
  }

  Retry retry() const { return retry_; }
  // Whether the pipe can carry another call.
  bool pipe_is_sound() const { return pipe_is_sound_; }

 private:
  void WriteNext(absl::Time now) {
    const uint64_t size = progress_.payload.size();
    if (!sent_) {
      progress_.call.set_timeout_seconds(absl::ToDoubleSeconds(progress_.deadline - now));
      if (!progress_.last_known_unanswered) progress_.last_known_unanswered = now;
      progress_.call.set_silence_seconds(
          absl::ToDoubleSeconds(now - *progress_.last_known_unanswered));
      sent_ = size <= wire::kEagerPayloadBytes ? size : 0;
      pipe_.Write(wire::MakeFrame(progress_.header, *progress_.payload.Slices(0, *sent_)));
    } else if (proceeding_ && *sent_ < size) {
      const uint64_t begin =
          std::exchange(*sent_, std::min(size, *sent_ + progress_.header.chunk_size()));
      pipe_.Write(wire::MakeFrame(v1::ExchangeRequest(), *progress_.payload.Slices(begin, *sent_)));
    }
  }

  absl::Status OnFrame(const grpc::ByteBuffer& bytes, absl::Time now) {
    v1::ExchangeResponse frame;
    GP_ASSIGN_OR_RETURN(const wire::Chunk chunk, wire::Chunk::Parse(bytes, frame));
    switch (frame.kind_case()) {
      case v1::ExchangeResponse::kNotice:
        progress_.last_known_unanswered = now;
        if (!frame.notice().empty()) progress_.watcher.warn(frame.notice());
        return absl::OkStatus();
      case v1::ExchangeResponse::kProceed:
        proceeding_ = true;
        return absl::OkStatus();
      case v1::ExchangeResponse::kFailure:
        if (frame.failure().retry()) retry_ = Retry::kAtOnce;
        pipe_is_sound_ = !proceeding_ || sent_ == progress_.payload.size();
        return {static_cast<absl::StatusCode>(std::max(frame.failure().code(), 1)),
                frame.failure().message()};
      case v1::ExchangeResponse::kResponse: {
        response_ = std::move(*frame.mutable_response());
        GP_ASSIGN_OR_RETURN(body_, wire::PayloadBuffer::Allocate(frame.payload_size()));
        break;
      }
      case v1::ExchangeResponse::KIND_NOT_SET:
        break;
    }
    return body_ ? body_->Append(chunk) : absl::OkStatus();
  }

  absl::Status TimedOut() const {
    const uint64_t size = progress_.payload.size();
    std::string missing = "has not answered";
    if (!sent_) missing = "has not accepted a connection";
    if (proceeding_ && *sent_ < size) {
      missing = absl::StrFormat("has taken %s of %s", FormatBytes(*sent_), FormatBytes(size));
    }
    if (body_) {
      missing = absl::StrFormat("has sent %s of %s", FormatBytes(body_->filled()),
                                FormatBytes(body_->size()));
    }
    return Failure(absl::StatusCode::kDeadlineExceeded, "timed out after %s: the server at %s %s",
                   FormatSeconds(progress_.watcher.timeout), progress_.watcher.address, missing);
  }

  Pipe& pipe_;
  Progress& progress_;
  std::optional<uint64_t> sent_;  // Of the payload. No value before the header.
  bool proceeding_ = false;
  v1::AnyResponse response_;
  std::optional<wire::PayloadBuffer> body_;
  Retry retry_ = Retry::kNo;
  bool pipe_is_sound_ = false;
};

// Lets the server free a take's result now, and not at the lane's next call.
void Acknowledge(Pipe& pipe) {
  if (!pipe.is_writable()) return;
  v1::ExchangeRequest frame;
  frame.set_acknowledge(true);
  pipe.Write(wire::MakeFrame(frame));
}

}  // namespace

Lane::Lane(std::shared_ptr<grpc::Channel> channel)
    : channel_(std::move(channel)), id_(RandomId()) {}

Lane::~Lane() = default;

absl::StatusOr<Answer> Lane::Call(Request request, const Watcher& watcher, bool resume) {
  GP_RETURN_IF_ERROR(request.payload.status());
  const absl::Time began = MonotonicNow();
  Progress progress = {.call = *wire::CallOf(request.message),
                       .payload = request.payload,
                       .watcher = watcher,
                       .deadline = began + watcher.timeout,
                       .next_check = began + kCheckEvery};
  progress.call.set_lane(id_);
  progress.call.set_sequence(resume ? sequence_ : ++sequence_);
  if (!resume) attempt_ = 0;
  progress.header.set_chunk_size(wire::kChunkBytes);
  progress.header.set_payload_size(request.payload.size());
  progress.header.mutable_request()->Swap(&request.message);

  absl::Duration backoff = absl::ZeroDuration();
  absl::Time next_warning = absl::InfiniteFuture();
  for (int number = 0;; ++number) {
    progress.call.set_attempt(attempt_++);
    if (!pipe_) pipe_ = std::make_unique<Pipe>(channel_, wire::kExchangeMethod);
    const absl::Time attempt_began = MonotonicNow();
    Attempt attempt(*pipe_, progress);
    absl::StatusOr<Answer> answer = attempt.Run();
    if (answer.ok() && answer->message.has_take()) Acknowledge(*pipe_);
    in_doubt_ = !attempt.pipe_is_sound() && (resume || progress.last_known_unanswered);
    if (!attempt.pipe_is_sound()) pipe_.reset();
    if (attempt.retry() == Attempt::Retry::kNo) return answer;

    const bool was_cut = attempt.retry() == Attempt::Retry::kWhenConnected;
    const absl::Time now = MonotonicNow();
    const std::string why(answer.status().message());
    // The first retry is always made: an idle stream may have been dead for long.
    if (now >= progress.deadline && number > 0) {
      return Failure(was_cut ? absl::StatusCode::kUnavailable : absl::StatusCode::kDeadlineExceeded,
                     "timed out after %s: %s%s", FormatSeconds(watcher.timeout),
                     was_cut ? "cannot reach " : "", why);
    }
    if (now - attempt_began > kSlowAttempt && !absl::IsAborted(answer.status())) {
      const uint64_t smaller = progress.header.chunk_size() / 8;
      progress.header.set_chunk_size(std::max(smaller, wire::kSmallestChunkBytes));
    }
    if (!was_cut) continue;
    if (now >= next_warning) watcher.warn("still trying to reach " + why);
    if (now >= next_warning || number == 0) next_warning = now + kWarnEvery;
    watcher.connection_broke();
    Pipe::Pause(std::min(backoff, progress.deadline - now));
    backoff = std::clamp(2 * backoff, kFirstBackoff, kCheckEvery);
  }
}

}  // namespace gradpool::client
