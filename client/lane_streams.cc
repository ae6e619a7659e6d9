#include "client/lane_streams.h"

#include <algorithm>
#include <utility>

#include "base/random.h"
#include "base/threads/clock.h"
#include "client/shared_memory.h"
#include "wire/frames/frame.h"
#include "wire/network/channel.h"
#include "wire/shared_memory/segment_socket.h"

namespace gradpool::client {
namespace {

// A thread can wait for sockets or for gRPC, so while pipes are busy it looks at each in turn.
constexpr absl::Duration kTurn = absl::Milliseconds(2);
// Pipes that have not moved for this long are waiting for the server, whose word comes first.
constexpr absl::Duration kPipesAreHeldUp = absl::Seconds(1);

std::vector<std::shared_ptr<wire::Channel>> ChannelsOf(const std::vector<Peer>& peers) {
  std::vector<std::shared_ptr<wire::Channel>> channels(peers.size());
  std::ranges::transform(peers, channels.begin(), &Peer::channel);
  return channels;
}

}  // namespace

LaneStreams::LaneStreams(const std::vector<Peer>& peers)
    : peers_(peers), streams_(ChannelsOf(peers), wire::kExchangeMethod) {
  for (const Peer& peer : peers) pipes_.emplace_back(peer.pipes.get());
}

void LaneStreams::PreparePipes(size_t stream, uint64_t payload_size, absl::Time deadline) {
  pipes_[stream].Prepare(payload_size, deadline, [&] { return streams_.ServerOf(stream); });
}

uint64_t LaneStreams::OpenShortcut() {
  // A thread can wait for sockets or for gRPC, and a cluster's answers may come by both at once.
  if (has_tried_ || peers_.size() > 1 || !peers_.front().memory) return 0;
  const auto pool = peers_.front().memory->pool();
  if (!pool) return 0;
  has_tried_ = true;
  const uint64_t id = RandomId();
  shortcut_ = pool->OpenShortcut(id);
  return shortcut_ ? id : 0;
}

void LaneStreams::WriteHeader(v1::ExchangeRequest& header, std::vector<grpc::Slice> payload,
                              bool is_whole, size_t stream) {
  header.set_shortcut(OpenShortcut());
  const grpc::ByteBuffer frame = wire::MakeFrame(header, std::move(payload));
  is_on_shortcut_ = is_agreed_ && is_whole && !stream_is_busy_ && wire::Shortcut::Takes(frame);
  if (!is_on_shortcut_) return streams_.Write(frame, stream);
  // Next then finds it closed.
  if (!shortcut_->Send(frame)) wire::HangUp(shortcut_->socket());
}

void LaneStreams::WriteChunk(std::vector<grpc::Slice> payload, size_t stream) {
  streams_.Write(wire::MakeFrame(v1::ExchangeRequest(), std::move(payload)), stream);
}

void LaneStreams::OnAnswer(const v1::ExchangeResponse& frame) {
  stream_is_busy_ = false;
  pipes_moved_ = MonotonicNow();
  if (is_agreed_ || !shortcut_) return;
  is_agreed_ = frame.has_shortcut();
  if (!is_agreed_) shortcut_ = nullptr;
}

void LaneStreams::Acknowledge() {
  if (!streams_.is_writable()) return;
  v1::ExchangeRequest frame;
  frame.set_acknowledge(true);
  streams_.Write(wire::MakeFrame(frame));
  stream_is_busy_ = true;
}

wire::ClientStreams::Event LaneStreams::NextBesidePipes(absl::Duration timeout) {
  using enum wire::ClientStreams::Event::Kind;
  if (broken_ && !pipes_[broken_->stream].is_receiving()) return *broken_;
  bool has_moved = false;
  std::vector<pollfd> awaited;
  for (size_t stream = 0; stream < pipes_.size(); ++stream) {
    const absl::StatusOr<bool> moved = pipes_[stream].Move();
    if (!moved.ok()) return {.kind = kBroken, .stream = stream, .status = moved.status()};
    has_moved |= *moved;
    pipes_[stream].AddAwaited(awaited);
  }
  if (has_moved) pipes_moved_ = MonotonicNow();
  const bool are_held_up = MonotonicNow() - pipes_moved_ > kPipesAreHeldUp;
  if (broken_ && are_held_up) return *broken_;
  const absl::Duration turn = has_moved ? absl::ZeroDuration() : std::min(timeout, kTurn);
  wire::ClientStreams::Event event;
  if (!broken_) event = streams_.Next(are_held_up ? turn : absl::ZeroDuration());
  if (event.kind == kBroken) broken_ = std::exchange(event, {});
  if (event.kind == kNothing && !has_moved && !are_held_up) AwaitAny(awaited, turn);
  return event;
}

wire::ClientStreams::Event LaneStreams::Next(absl::Duration timeout) {
  using Kind = wire::Shortcut::Event::Kind;
  using enum wire::ClientStreams::Event::Kind;
  if (std::ranges::any_of(pipes_, &LanePipes::is_busy)) return NextBesidePipes(timeout);
  if (broken_) return *broken_;
  // A stream that is not writable becomes so only by being waited on.
  if (!is_on_shortcut_ || !streams_.is_writable()) return streams_.Next(timeout);
  wire::Shortcut::Event event = shortcut_->Next(timeout);
  if (event.kind == Kind::kClosed)
    return {.kind = kBroken, .status = absl::UnavailableError("the server closed the stream")};
  is_on_shortcut_ = event.kind != Kind::kDetour;
  wire::ClientStreams::Event result = {.kind = event.kind == Kind::kFrame ? kMessage : kNothing};
  result.message.Swap(&event.frame);
  return result;
}

}  // namespace gradpool::client
