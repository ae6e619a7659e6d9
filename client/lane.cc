#include "client/lane.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/random.h"
#include "base/status.h"
#include "base/text/text.h"
#include "base/threads/clock.h"
#include "client/attempt.h"
#include "client/shared_memory.h"
#include "wire/frames/limits.h"
#include "wire/messages/any_request.h"
#include "wire/network/channel.h"

namespace gradpool::client {
namespace {

using Retry = Attempt::Retry;

constexpr absl::Duration kFirstBackoff = absl::Milliseconds(5);
// The server sees progress only in whole chunks. An attempt that took longer than this may have
// been cut off for a link too slow for them, so the next uses smaller ones.
constexpr absl::Duration kSlowAttempt = absl::Milliseconds(100);
// Chunks grow to what the link has been seen to move in this time.
constexpr absl::Duration kTimeForAChunk = absl::Milliseconds(250);
constexpr absl::Duration kWarnEvery = absl::Seconds(30);

// Shard 0 remembers its verdict on this Step, so another attempt needs no gradients to go on to
// the read.
void LeaveOutGradients(Progress& progress) {
  for (Progress::Part& part : progress.parts) {
    v1::PushRequest& push = *part.header.mutable_request()->mutable_step()->mutable_push();
    push.clear_gradients();
    push.clear_gradient_list();
    part.payload = wire::PayloadWriter();
  }
}

// The time may include a wait for other workers, so a call can show only that a link is fast.
void GrowChunks(uint64_t bytes, absl::Duration took, std::atomic<uint64_t>& chunk_size) {
  const double share = std::min(absl::FDivDuration(kTimeForAChunk, took), 2.0);
  const uint64_t fits = std::bit_floor(static_cast<uint64_t>(static_cast<double>(bytes) * share));
  if (fits > chunk_size) chunk_size = std::min(fits, wire::kChunkBytes);
}

// The pauses and warnings between the attempts of one call, and its end.
class Patience {
 public:
  explicit Patience(Progress& progress) : progress_(progress) {}

  // Returns once it is time for the next attempt, or fails if there is to be none.
  absl::Status Await(Retry retry, const absl::Status& failure, absl::Time attempt_began) {
    const absl::Time now = MonotonicNow();
    std::string why(failure.message());
    if (retry == Retry::kWhenReady) last_word_ = why;
    if (retry == Retry::kWhenConnected) {
      why =
          "cannot reach " + why + (last_word_.empty() ? "" : "; the last word was: " + last_word_);
    }
    // The first retry is always made: an idle stream may have been dead for long.
    if (now >= progress_.deadline && retries_ > 0) {
      return Failure(retry == Retry::kAtOnce ? absl::StatusCode::kDeadlineExceeded
                                             : absl::StatusCode::kUnavailable,
                     "timed out after %s: %s", FormatSeconds(progress_.watcher.timeout), why);
    }
    if (now - attempt_began > kSlowAttempt && !absl::IsAborted(failure)) {
      progress_.chunk_size = std::max(progress_.chunk_size / 8, wire::kSmallestChunkBytes);
      progress_.watcher.chunk_size = progress_.chunk_size;
    }
    if (retries_++ == 0) next_warning_ = now + kWarnEvery;
    if (retry == Retry::kAtOnce) return absl::OkStatus();
    if (now >= next_warning_) {
      progress_.watcher.warn("still trying: " + why);
      next_warning_ = now + kWarnEvery;
    }
    progress_.watcher.pause(std::min(backoff_, progress_.deadline - now));
    backoff_ = std::clamp(2 * backoff_, kFirstBackoff, kCheckEvery);
    return absl::OkStatus();
  }

 private:
  Progress& progress_;
  int retries_ = 0;
  absl::Duration backoff_;
  absl::Time next_warning_;
  std::string last_word_;  // Of a server that is shutting down or recovering.
};

}  // namespace

Lane::Lane(std::vector<Peer> peers) : peers_(std::move(peers)), id_(RandomId()) {}

Lane::~Lane() = default;

void Lane::Reconnect() {
  streams_.reset();
  for (const Peer& peer : peers_) {
    if (peer.memory) peer.memory->NoteMoves(peer.channel->moves());
  }
  streams_ = std::make_unique<LaneStreams>(peers_);
}

absl::StatusOr<std::vector<Answer>> Lane::Call(std::vector<Request> requests,
                                               const Watcher& watcher, bool resume) {
  const absl::Time began = MonotonicNow();
  Progress progress = {.peers = peers_,
                       .parts = std::vector<Progress::Part>(peers_.size()),
                       .watcher = watcher,
                       .deadline = began + watcher.timeout,
                       .next_check = began + kCheckEvery,
                       .chunk_size = watcher.chunk_size};
  for (const Request& request : requests) GP_RETURN_IF_ERROR(request.payload.status());
  if (!resume) {
    ++sequence_;
    attempt_ = 0;
  }
  for (size_t shard = 0; shard < peers_.size(); ++shard) {
    Progress::Part& part = progress.parts[shard];
    part.header.mutable_request()->Swap(&requests[shard].message);
    part.payload = std::move(requests[shard].payload);
    part.room = std::move(requests[shard].room);
    part.call = wire::CallOf(*part.header.mutable_request());
    part.call->set_lane(id_);
    part.call->set_sequence(sequence_);
    if (const Shard to = peers_[shard].shard; to.count > 1 && !requests[shard].is_whole) {
      part.call->set_shard(to.index);
      part.call->set_shards(to.count);
    }
  }

  for (Patience patience(progress);;) {
    for (Progress::Part& part : progress.parts) part.call->set_attempt(attempt_);
    ++attempt_;
    const absl::Time attempt_began = MonotonicNow();
    if (!streams_ || streams_->FindMove({}).kind == wire::ClientStreams::Event::Kind::kBroken)
      Reconnect();
    Attempt attempt(*streams_, progress);
    absl::StatusOr<std::vector<Answer>> answers = attempt.Run();
    in_doubt_ = !attempt.streams_are_sound() && (resume || progress.last_known_unanswered);
    if (!attempt.streams_are_sound()) streams_.reset();
    if (answers.ok())
      GrowChunks(attempt.most_bytes(), MonotonicNow() - attempt_began, watcher.chunk_size);
    if (attempt.retry() != Retry::kNo) {
      GP_RETURN_IF_ERROR(patience.Await(attempt.retry(), answers.status(), attempt_began));
    } else if (answers.ok() && answers->size() < peers_.size() &&
               answers->front().message.has_step()) {
      LeaveOutGradients(progress);
    } else {
      if (answers.ok() && answers->front().message.has_take()) streams_->Acknowledge();
      return answers;
    }
  }
}

}  // namespace gradpool::client
