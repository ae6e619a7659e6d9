// The Exchange stream: calls one after the other, with their payloads in chunks.
#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "base/retry.h"
#include "base/text/text.h"
#include "server/calls/call.h"
#include "server/pipes/pipes_end.h"
#include "server/shared_memory/shared_payloads.h"
#include "server/shared_memory/shortcut_end.h"
#include "server/streams/stream.h"
#include "wire/frames/frame.h"
#include "wire/frames/limits.h"

namespace gradpool::server {
namespace {

// A client that sends calls and reads no answers is not listened to past this many.
constexpr size_t kMostFramesQueued = 4;
// An upload that would hold others up for so many more stall timeouts is too slow at any rate.
constexpr double kMostStallTimeoutsLeft = 30;

class ExchangeStream final : public Stream, public Caller {
 public:
  ExchangeStream(Daemon& daemon, OpenStreams& streams)
      : Stream(daemon, streams), stall_alarm_(daemon.runtime.clock) {}

  void Post(std::function<void()> task, size_t bytes) override { Run(std::move(task), bytes); }

  void ReceivePayload() override {
    if (shared_.has_request()) return ReceiveShared();
    auto buffer = wire::PayloadBuffer::Allocate(payload_size_);
    if (!buffer.ok()) return call_->Answer(buffer.status());
    payload_ = *std::move(buffer);
    payload_began_ = Now();
    NoteProgress();
    Append(std::exchange(first_chunk_, {}));
    if (!payload_) return;
    if (ending_) return DropPayload();
    if (request_is_piped_) {
      pipes_->Receive(call_in_pipes_, *payload_);
      MovePipesLater();
    }
    QueueProceed();
  }

  void SendNotice(const std::string& text) override {
    if (is_writing()) return;
    v1::ExchangeResponse frame;
    frame.set_notice(text);
    Queue({wire::MakeFrame(frame)});
  }

  void Send(absl::StatusOr<std::shared_ptr<Reply>> reply) override {
    const uint64_t size = reply.ok() ? (*reply)->payload.size() : 0;
    if (shared_.InboxTakes(size))
      return WhileCallLasts([this, reply] { SendShared(*reply); }, size);
    DropCall();
    if (!reply.ok()) return QueueFailure(reply.status());
    const bool is_piped = call_in_pipes_ != 0 && wire::IsForPipes(size) && !ending_;
    is_piped ? SendInPipes(*std::move(reply)) : QueueReply(*std::move(reply));
  }

 private:
  // A frame that is ready, or a reply whose frames are made as they are sent.
  struct Outgoing {
    grpc::ByteBuffer frame;
    std::shared_ptr<Reply> reply;
    v1::ExchangeResponse header;  // Of the reply, until it has been sent.
    uint64_t sent = 0;            // Of the reply's payload.
  };

  Access needed_access() const override { return Access::kRead; }

  void Begin() override {
    stall_alarm_.OnRing(IfAlive([this] { CheckOnPayload(); }));
    ReadNext();
  }

  void OnClosed() override {
    DropCall();
    shared_ = {};
    pipes_ = nullptr;
    shortcut_ = nullptr;
    is_on_shortcut_ = false;
    outbox_.clear();
  }

  void OnShutdown() override { EndWith(daemon().registry.status()); }

  // Takes no more frames. A call that has its payload is still answered.
  void EndWith(const absl::Status& status) {
    if (!ending_) ending_ = status;
    payload_ ? DropPayload() : WriteNext();
  }

  void DropPayload() {
    Break(ending_->ok() ? Unfinished(absl::StatusCode::kInvalidArgument, "ended")
                        : call_->Explained(*ending_),
          /*retry=*/false);
  }

  void ReadNext() {
    if (reading_ || ending_ || outbox_.size() > kMostFramesQueued) return;
    reading_ = true;
    Read([this](const grpc::ByteBuffer* frame) {
      reading_ = false;
      if (frame == nullptr) return EndWith(absl::OkStatus());
      ReadNext();  // So that the next chunk arrives while this one is copied.
      OnFrame(*frame, /*by_shortcut=*/false);
    });
  }

  void TakeShortcut(uint64_t id) {
    if (id == 0 || shortcut_ || daemon().segments == nullptr) return;
    shortcut_ = daemon().segments->TakeShortcut(id);
    if (shortcut_ && !AwaitShortcut()) shortcut_ = nullptr;
  }

  bool AwaitShortcut() {
    return shortcut_->WhenReadable(IfAlive([this] { ReadShortcut(); }));
  }

  void ReadShortcut() {
    using enum wire::Shortcut::Event::Kind;
    if (!shortcut_) return;
    const wire::Shortcut::Event event = shortcut_->Next();
    if (event.kind == kClosed || event.kind == kDetour || outbox_.size() > kMostFramesQueued)
      return HangUp();
    if (event.kind == kFrame) OnFrame(event.frame, /*by_shortcut=*/true);
    if (shortcut_ && !AwaitShortcut()) HangUp();
  }

  // With no answer. By default, the client has closed the shortcut or does not keep to its rules.
  void HangUp(const char* why = "the stream's shortcut has ended") {
    OnClosed();
    Finish(absl::CancelledError(why));
  }

  void OnFrame(const grpc::ByteBuffer& frame, bool by_shortcut) {
    if (ending_ || !is_open()) return;
    if (const absl::Status status = Understand(frame, by_shortcut); !status.ok())
      Break(status, /*retry=*/false);
  }

  absl::Status Understand(const grpc::ByteBuffer& frame, bool by_shortcut) {
    v1::ExchangeRequest header;
    is_on_shortcut_ = by_shortcut;
    GP_ASSIGN_OR_RETURN(wire::Chunk chunk, wire::Chunk::Parse(frame, header));
    if (header.kind_case() == v1::ExchangeRequest::KIND_NOT_SET) {
      if (!payload_) return InvalidArgument("a chunk of payload came with no `proceed` before it");
      if (request_is_piped_) return InvalidArgument("a chunk came beside `payload_in_pipes`");
      Append(chunk);
      return absl::OkStatus();
    }
    if (call_ || piped_reply_)
      return InvalidArgument("a request came before the last one had been answered");
    if (acknowledged_) std::exchange(acknowledged_, nullptr)();
    if (!header.has_request()) return absl::OkStatus();
    TakeShortcut(header.shortcut());
    GP_RETURN_IF_ERROR(NotePipes(header, chunk));
    if (header.request().method_case() == v1::AnyRequest::METHOD_NOT_SET) {
      QueueFailure(absl::UnimplementedError("the request names no method that this server has"));
      return absl::OkStatus();
    }
    if (chunk.size() > 0 && !header.extents().empty())
      return InvalidArgument("a request has both `payload` and `extents`");
    shared_ = SharedPayloads(daemon().segments, header);
    if (const absl::Status status = shared_.status(); !status.ok()) {
      QueueFailure(status, /*retry=*/absl::IsAborted(status));
      return absl::OkStatus();
    }

    payload_size_ = header.payload_size();
    chunk_size_ = header.chunk_size() == 0
                      ? wire::kChunkBytes
                      : std::clamp(header.chunk_size() & ~uint64_t{7}, wire::kSmallestChunkBytes,
                                   wire::kChunkBytes);
    const bool is_whole = chunk.size() >= payload_size_;
    Call::Arrival arrival = {.request = std::move(*header.mutable_request()),
                             .access = access(),
                             .payload_size = payload_size_,
                             .inline_size = frame.Length() - chunk.size(),
                             .is_on_slow_link = chunk_size_ < wire::kFirstChunkBytes,
                             .inbox = shared_.inbox()};
    first_chunk_ = std::move(chunk);
    const CallPtr call = call_ = std::make_shared<Call>(
        daemon(), std::shared_ptr<Caller>(shared_from_this(), this), std::move(arrival));
    streams().TakeOverLane(call->id().lane, *this);
    call->Start(shared_.has_request() ? IsEager(*call) : is_whole);
    return absl::OkStatus();
  }

  absl::Status NotePipes(const v1::ExchangeRequest& header, const wire::Chunk& chunk) {
    call_in_pipes_ = header.call_in_pipes();
    request_is_piped_ = header.payload_in_pipes();
    offers_pipes_ = header.wants_pipes();
    if (offers_pipes_)
      pipes_ = std::make_unique<PipesEnd>(daemon(), IfAlive([this] { MovePipes(); }));
    const bool are_open = pipes_ && pipes_->is_open();
    if (are_open && call_in_pipes_ == 0) pipes_ = nullptr;  // The client has closed its end.
    if (!are_open && call_in_pipes_ != 0)
      return InvalidArgument("a request has `call_in_pipes`, and the stream's pipes are not open");
    if (request_is_piped_ && (call_in_pipes_ == 0 || !wire::IsForPipes(header.payload_size()) ||
                              chunk.size() > 0 || !header.extents().empty())) {
      return InvalidArgument("`payload_in_pipes` needs `call_in_pipes`, and a large payload alone");
    }
    return absl::OkStatus();
  }

  void SendInPipes(std::shared_ptr<Reply> reply) {
    v1::ExchangeResponse header = HeaderOf(*reply);
    header.set_payload_in_pipes(true);
    pipes_->Send(call_in_pipes_, std::exchange(reply->payload, wire::PayloadWriter()));
    piped_reply_ = std::move(reply);
    NoteProgress();
    MovePipesLater();
    Queue({wire::MakeFrame(header)});
  }

  // The copies leave the thread that is here, which may have other calls to answer.
  void MovePipesLater() {
    Run([this] { MovePipes(); }, kCheapWorkBytes + 1);
  }

  void MovePipes() {
    if (!pipes_) return;
    const bool is_receiving = pipes_->is_receiving();
    const absl::StatusOr<bool> has_more = pipes_->Advance();
    if (!has_more.ok()) return OnFailureOfPipes(has_more.status(), is_receiving);
    if (*has_more && (pipes_->is_sending() || pipes_->is_receiving())) MovePipesLater();
    if (is_receiving) return OnPayloadGrown();
    if (!piped_reply_) return;
    if (pipes_->is_sending()) return WatchProgress();
    acknowledged_ = std::move(std::exchange(piped_reply_, nullptr)->acknowledged);
    WriteNext();
  }

  void OnFailureOfPipes(const absl::Status& status, bool was_receiving) {
    if (absl::IsAborted(status)) {
      DropCall();
      return QueueFailure(Overtaken(), /*retry=*/true);
    }
    pipes_ = nullptr;
    if (was_receiving || piped_reply_) Break(status, /*retry=*/absl::IsUnavailable(status));
  }

  // For a payload in shared memory. It is there already, but a large one waits its turn as if not.
  static bool IsEager(const Call& call) { return call.tensor_bytes() <= wire::kEagerPayloadBytes; }

  void ReceiveShared() {
    if (!IsEager(*call_)) QueueProceed();
    if (!call_) return;  // That has found the client gone.
    // Only a Step's sender waits until its gradients have been used.
    if (call_->request().has_step() && !call_->is_split())
      return call_->Received(shared_.LendRequest());
    WhileCallLasts(
        [this] {
          absl::StatusOr<wire::PayloadReader> copy = shared_.CopyRequest(daemon().runtime.executor);
          copy.ok() ? call_->Received(*std::move(copy)) : call_->Answer(copy.status());
        },
        payload_size_);
  }

  void SendShared(const std::shared_ptr<Reply>& reply) {
    const bool is_whole = shared_.FillInbox(reply->payload, daemon().runtime.executor);
    DropCall();
    if (!is_whole) return QueueFailure(Overtaken(), /*retry=*/true);
    acknowledged_ = std::move(reply->acknowledged);
    const v1::ExchangeResponse header = HeaderOf(*reply);
    // Its sender may push at once, and the variables are then best free to be changed in place.
    reply->payload = wire::PayloadWriter();
    reply->charge.Release();
    Queue({wire::MakeFrame(header)});
  }

  // Large copies leave the network's threads.
  void WhileCallLasts(std::function<void()> copy, uint64_t bytes) {
    Run(
        [this, call = call_, copy = std::move(copy)] {
          if (call == call_) copy();
        },
        bytes);
  }

  void Append(const wire::Chunk& chunk) {
    if (const absl::Status status = payload_->Append(chunk); !status.ok()) {
      return Break(call_->Explained(status), /*retry=*/false);
    }
    OnPayloadGrown();
  }

  void OnPayloadGrown() {
    if (!payload_->is_whole()) return WatchProgress();
    call_->Received({std::exchange(payload_, std::nullopt)->Release(), payload_size_});
  }

  // Of the payload that is arriving, or else of the reply that is in the pipes.
  uint64_t BytesMoved() const { return payload_ ? payload_->filled() : pipes_->sent(); }

  void WatchProgress() {
    // A sender could otherwise keep its reservation for days, a byte at a time.
    if (BytesMoved() - moved_at_last_progress_ >= wire::kSmallestChunkBytes) NoteProgress();
    stall_alarm_.NoLaterThan(last_progress_ + daemon().options.stall_timeout);
  }

  void NoteProgress() {
    last_progress_ = Now();
    moved_at_last_progress_ = BytesMoved();
  }

  void CheckOnPayload() {
    stall_alarm_.Clear();
    const absl::Time cut_off = last_progress_ + daemon().options.stall_timeout;
    std::string how = "stalled for " + FormatSeconds(daemon().options.stall_timeout);
    if (piped_reply_ && Now() < cut_off) return stall_alarm_.NoLaterThan(cut_off);
    if (piped_reply_)
      return Break(absl::DeadlineExceededError("the response " + how), /*retry=*/true);
    if (!payload_) return;
    if (Now() < cut_off) {
      // Slow senders take turns, or none of them would ever finish.
      if (!IsTrickling() || !daemon().runtime.budget.HoldsUpAFastCall())
        return stall_alarm_.NoLaterThan(cut_off);
      how = "was too slow to keep memory that others wait for";
    }
    Break(Unfinished(absl::StatusCode::kDeadlineExceeded, how), /*retry=*/true);
  }

  bool IsTrickling() const {
    const double timeouts =
        absl::FDivDuration(Now() - payload_began_, daemon().options.stall_timeout);
    const double bytes_in_timeout = static_cast<double>(payload_->filled()) / timeouts;
    const double timeouts_left =
        static_cast<double>(payload_->size() - payload_->filled()) / bytes_in_timeout;
    return timeouts_left > (bytes_in_timeout < wire::kChunkBytes ? 1 : kMostStallTimeoutsLeft);
  }

  absl::Status Unfinished(absl::StatusCode code, const std::string& how) const {
    return call_->Explained(Failure(code,
                                    "the payload %s after %d of its %d bytes, and was dropped", how,
                                    payload_->filled(), payload_->size()));
  }

  // Fails the call and then the stream, since what the client sends next could not be understood.
  void Break(const absl::Status& status, bool retry) {
    DropCall();
    ending_ = status;
    QueueFailure(status, retry);
  }

  void DropCall() {
    if (pipes_) pipes_->Stop();
    piped_reply_ = nullptr;
    payload_.reset();
    first_chunk_ = {};
    if (call_) std::exchange(call_, nullptr)->Abandon();
  }

  static absl::Status Overtaken() {
    return absl::AbortedError("this read was overtaken by later steps");
  }

  static grpc::ByteBuffer FailureFrame(const absl::Status& status, bool retry,
                                       v1::ExchangeResponse frame) {
    frame.mutable_failure()->set_code(static_cast<int>(status.code()));
    frame.mutable_failure()->set_message(std::string(status.message()));
    frame.mutable_failure()->set_retry(retry || IsRetryable(status));
    return wire::MakeFrame(frame);
  }

  void QueueFailure(const absl::Status& status, bool retry = false) {
    if (!shared_.TakeInboxBack()) return HangUp("a call failed while its inbox was in use");
    Queue({FailureFrame(status, retry, Conclusion())});
  }

  // What the frame with a response or a failure says besides.
  v1::ExchangeResponse Conclusion() {
    v1::ExchangeResponse frame;
    shared_.Conclude(frame);
    frame.set_has_shortcut(shortcut_ != nullptr);
    if (std::exchange(offers_pipes_, false) && pipes_) pipes_->Offer(*frame.mutable_pipes());
    return frame;
  }

  void QueueProceed() {
    v1::ExchangeResponse frame;
    frame.set_proceed(true);
    Queue({wire::MakeFrame(frame)});
  }

  v1::ExchangeResponse HeaderOf(Reply& reply) {
    v1::ExchangeResponse header = Conclusion();
    *header.mutable_response() = std::move(reply.message);
    header.set_payload_size(reply.payload.size());
    return header;
  }

  void QueueReply(std::shared_ptr<Reply> reply) {
    v1::ExchangeResponse header = HeaderOf(*reply);
    Queue({.reply = std::move(reply), .header = std::move(header)});
  }

  void Queue(Outgoing outgoing) {
    outbox_.push_back(std::move(outgoing));
    WriteNext();
  }

  void WriteNext() {
    if (is_writing() || !is_open()) return;
    if (outbox_.empty()) {
      if (ending_ && !call_ && !piped_reply_) Finish(*ending_);
      return;
    }
    Outgoing& next = outbox_.front();
    const std::shared_ptr<Reply> reply = next.reply;
    const grpc::ByteBuffer frame = reply ? NextFrameOf(next) : next.frame;
    if (!next.reply) outbox_.pop_front();
    if (is_on_shortcut_) {
      is_on_shortcut_ = wire::Shortcut::Takes(frame);
      if (!(is_on_shortcut_ ? shortcut_->Send(frame) : shortcut_->SendDetour())) return HangUp();
      if (is_on_shortcut_) return WriteNext();
    }
    // The reply's charge lasts until its last frame has gone.
    Write(frame, [this, reply] {
      WriteNext();
      ReadNext();
    });
  }

  // Clears `outgoing.reply` with its last frame.
  grpc::ByteBuffer NextFrameOf(Outgoing& outgoing) {
    const std::shared_ptr<Reply> reply = outgoing.reply;
    const uint64_t size = reply->payload.size();
    const uint64_t begin = outgoing.sent;
    const uint64_t end = std::min(size, begin + chunk_size_);
    auto slices = reply->payload.Slices(begin, end);
    if (!slices || end == size) outgoing.reply = nullptr;
    v1::ExchangeResponse frame = std::exchange(outgoing.header, {});
    if (!slices) return FailureFrame(Overtaken(), /*retry=*/true, std::move(frame));
    outgoing.sent = end;
    if (end == size) acknowledged_ = std::move(reply->acknowledged);
    return wire::MakeFrame(frame, *std::move(slices));
  }

  CallPtr call_;  // Until it is answered.
  uint64_t payload_size_ = 0;
  uint64_t chunk_size_ = wire::kChunkBytes;
  wire::Chunk first_chunk_;                     // Until there is room for the payload.
  std::optional<wire::PayloadBuffer> payload_;  // While it is arriving.
  SharedPayloads shared_;
  absl::Time payload_began_;
  absl::Time last_progress_;
  uint64_t moved_at_last_progress_ = 0;
  Alarm stall_alarm_;
  std::function<void()> acknowledged_;

  std::unique_ptr<PipesEnd> pipes_;
  bool offers_pipes_ = false;  // With this call's answer.
  uint64_t call_in_pipes_ = 0;
  bool request_is_piped_ = false;
  std::shared_ptr<Reply> piped_reply_;  // Its charge lasts until its last chunk has gone.

  std::unique_ptr<ShortcutEnd> shortcut_;
  bool is_on_shortcut_ = false;  // The last frame came by it, and none has been too large since.

  bool reading_ = false;
  std::deque<Outgoing> outbox_;
  std::optional<absl::Status> ending_;  // To finish with, once all is answered.
};

}  // namespace

std::shared_ptr<Stream> NewExchangeStream(Daemon& daemon, OpenStreams& streams) {
  return std::make_shared<ExchangeStream>(daemon, streams);
}

}  // namespace gradpool::server
