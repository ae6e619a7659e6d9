#include "client/pipe.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/generic/generic_stub.h>

#include <thread>

#include "base/clock.h"
#include "wire/channel.h"

namespace gradpool::client {
namespace {

// A cancelled stream normally winds up at once.
constexpr absl::Duration kTimeToWindUp = absl::Milliseconds(20);

gpr_timespec In(absl::Duration timeout) {
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_nanos(absl::ToInt64Nanoseconds(timeout), GPR_TIMESPAN));
}

}  // namespace

struct Pipe::State {
  // Each flag says that its operation is under way, and its address is the operation's tag.
  bool starting = true;
  bool writing = false;
  bool reading = false;
  bool finishing = false;
  bool failed = false;

  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
  grpc::ByteBuffer incoming;
  grpc::ByteBuffer message;
  grpc::Status status;

  // The flag of the operation that has ended, or null.
  bool* Await(absl::Duration timeout, bool& ok) {
    void* tag = nullptr;
    if (queue.AsyncNext(&tag, &ok, In(timeout)) != grpc::CompletionQueue::GOT_EVENT) return nullptr;
    auto* flag = static_cast<bool*>(tag);
    *flag = false;
    return flag;
  }

  void Read() {
    reading = true;
    stream->Read(&incoming, &reading);
  }

  // Whether every operation ended with no pause as long as `timeout`.
  bool Drain(absl::Duration timeout) {
    for (bool ok = false; starting || writing || reading || finishing;) {
      if (Await(timeout, ok) == nullptr) return false;
    }
    return true;
  }
};

Pipe::Pipe(const std::shared_ptr<grpc::Channel>& channel, const char* method)
    : state_(std::make_unique<State>()) {
  state_->stream = grpc::GenericStub(channel).PrepareCall(&state_->context, method, &state_->queue);
  state_->stream->StartCall(&state_->starting);
}

Pipe::~Pipe() {
  state_->context.TryCancel();
  if (state_->Drain(kTimeToWindUp)) return;
  // A write that is stuck in the socket ends only when the connection does.
  std::thread([state = std::move(state_)] {
    while (!state->Drain(absl::Seconds(1))) continue;
  }).detach();
}

Pipe::Event Pipe::Next(absl::Duration timeout) {
  State& state = *state_;
  bool ok = false;
  const bool* ended = state.Await(timeout, ok);
  if (ended == nullptr) return Event::kNothing;
  if (ended == &state.finishing) return Event::kBroken;
  state.failed |= !ok;
  if (!ok && ended != &state.writing) {
    state.finishing = true;
    state.stream->Finish(&state.status, &state.finishing);
  }
  // After a failed write, reading goes on: the server may have said why.
  if (!ok) return Event::kNothing;
  if (ended == &state.reading) state.message.Swap(&state.incoming);
  if (ended != &state.writing) state.Read();
  return ended == &state.reading ? Event::kMessage : Event::kWritable;
}

bool Pipe::is_writable() const { return !state_->starting && !state_->writing && !state_->failed; }

void Pipe::Write(const grpc::ByteBuffer& message) {
  state_->writing = true;
  state_->stream->Write(message, &state_->writing);
}

grpc::ByteBuffer Pipe::TakeMessage() {
  grpc::ByteBuffer message;
  message.Swap(&state_->message);
  return message;
}

absl::Status Pipe::status() const {
  if (state_->status.ok()) return absl::UnavailableError("the server closed the stream");
  return wire::FromGrpc(state_->status);
}

void Pipe::Pause(absl::Duration duration) {
  grpc::CompletionQueue queue;
  void* tag = nullptr;
  bool ok = false;
  queue.AsyncNext(&tag, &ok, In(duration));
}

}  // namespace gradpool::client
