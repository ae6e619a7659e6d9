#include "wire/network/client_streams.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/generic/generic_stub.h>

#include <deque>
#include <thread>

#include "absl/strings/str_replace.h"
#include "base/threads/clock.h"
#include "wire/network/channel.h"

namespace gradpool::wire {
namespace {

// A cancelled stream normally winds up at once.
constexpr absl::Duration kTimeToWindUp = absl::Milliseconds(20);

// After this, a wait asks whether the servers are still where they were.
constexpr absl::Duration kSuspectSilence = absl::Milliseconds(1500);

// Its address is its tag in the queue.
struct Operation {
  size_t stream;
  bool under_way = false;
};

struct Stream {
  explicit Stream(size_t index) : start{index}, write{index}, read{index}, finish{index} {}

  Operation start, write, read, finish;
  bool failed = false;
  std::shared_ptr<Channel> channel;
  uint64_t moves = 0;  // Of its channel, when it began.
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call;
  grpc::ByteBuffer incoming;
  grpc::Status status;
};

}  // namespace

gpr_timespec DeadlineIn(absl::Duration timeout) {
  // gRPC would round the present up to its next millisecond.
  if (timeout <= absl::ZeroDuration()) return gpr_inf_past(GPR_CLOCK_MONOTONIC);
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_nanos(absl::ToInt64Nanoseconds(timeout), GPR_TIMESPAN));
}

struct ClientStreams::State {
  grpc::CompletionQueue queue;
  std::deque<Stream> streams;
  int under_way = 0;
  absl::Duration silence;  // How long Next has waited in vain since the last event.

  Operation* Begin(Operation& operation) {
    operation.under_way = true;
    ++under_way;
    return &operation;
  }

  // The operation that has ended, or null.
  const Operation* Await(absl::Duration timeout, bool& ok) {
    void* tag = nullptr;
    if (queue.AsyncNext(&tag, &ok, DeadlineIn(timeout)) != grpc::CompletionQueue::GOT_EVENT)
      return nullptr;
    auto* operation = static_cast<Operation*>(tag);
    operation->under_way = false;
    --under_way;
    return operation;
  }

  // Whether every operation ended with no pause as long as `timeout`.
  bool Drain(absl::Duration timeout) {
    for (bool ok = false; under_way > 0;) {
      if (Await(timeout, ok) == nullptr) return false;
    }
    return true;
  }
};

ClientStreams::ClientStreams(const std::vector<std::shared_ptr<Channel>>& channels,
                             const char* method)
    : state_(std::make_unique<State>()) {
  for (const auto& channel : channels) {
    Stream& stream = state_->streams.emplace_back(state_->streams.size());
    stream.channel = channel;
    stream.moves = channel->moves();
    stream.call = grpc::GenericStub(channel->Prepare(stream.context))
                      .PrepareCall(&stream.context, method, &state_->queue);
    stream.call->StartCall(state_->Begin(stream.start));
  }
}

ClientStreams::~ClientStreams() {
  for (Stream& stream : state_->streams) stream.context.TryCancel();
  if (state_->Drain(kTimeToWindUp)) return;
  // A write that is stuck in the socket ends only when the connection does.
  std::thread([state = std::move(state_)] {
    while (!state->Drain(absl::Seconds(1))) continue;
  }).detach();
}

ClientStreams::Event ClientStreams::Next(absl::Duration timeout) {
  bool ok = false;
  const Operation* ended = state_->Await(timeout, ok);
  Event event;
  state_->silence = ended == nullptr ? state_->silence + timeout : absl::ZeroDuration();
  if (ended == nullptr) return FindMove(state_->silence);
  Stream& stream = state_->streams[event.stream = ended->stream];
  if (ended == &stream.finish) {
    event.kind = Event::Kind::kBroken;
    event.status = stream.status.ok() ? absl::UnavailableError("the server closed the stream")
                                      : stream.channel->Explain(FromGrpc(stream.status));
    return event;
  }
  stream.failed |= !ok;
  if (!ok && ended != &stream.write)
    stream.call->Finish(&stream.status, state_->Begin(stream.finish));
  // After a failed write, reading goes on: the server may have said why.
  if (!ok) return event;
  if (ended == &stream.read) event.message.Swap(&stream.incoming);
  if (ended != &stream.write) stream.call->Read(&stream.incoming, state_->Begin(stream.read));
  event.kind = ended == &stream.read ? Event::Kind::kMessage : Event::Kind::kWritable;
  return event;
}

ClientStreams::Event ClientStreams::FindMove(absl::Duration silence) {
  for (const Stream& stream : state_->streams) {
    if (silence >= kSuspectSilence) stream.channel->LookAgain();
    if (stream.channel->moves() == stream.moves) continue;
    return {.kind = Event::Kind::kBroken,
            .stream = stream.start.stream,
            .status = absl::UnavailableError("it is now at another address")};
  }
  return {};
}

bool ClientStreams::is_writable(size_t stream) const {
  const Stream& one = state_->streams[stream];
  return !one.start.under_way && !one.write.under_way && !one.failed;
}

void ClientStreams::Write(const grpc::ByteBuffer& message, size_t stream) {
  Stream& one = state_->streams[stream];
  one.call->Write(message, state_->Begin(one.write));
}

absl::StatusOr<Address> ClientStreams::ServerOf(size_t stream) const {
  // As in "ipv4:127.0.0.1:7411" or "ipv6:%5B::1%5D:7411".
  const std::string uri = state_->streams[stream].context.peer();
  return Address::Parse(absl::StrReplaceAll(uri.substr(uri.find(':') + 1),
                                            {{"%5B", "["}, {"%5D", "]"}, {"%25", "%"}}));
}

void ClientStreams::Pause(absl::Duration duration) {
  grpc::CompletionQueue queue;
  void* tag = nullptr;
  bool ok = false;
  queue.AsyncNext(&tag, &ok, DeadlineIn(duration));
}

}  // namespace gradpool::wire
