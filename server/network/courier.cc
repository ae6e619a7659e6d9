#include "server/network/courier.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <thread>
#include <utility>

#include "base/text/text.h"
#include "gradpool/v1/cluster.pb.h"
#include "server/failover/packing.h"
#include "wire/frames/frame.h"
#include "wire/network/channel.h"
#include "wire/network/client_streams.h"

namespace gradpool::server {
namespace {

using failover::Contact;

constexpr absl::Duration kLetterPingEvery = absl::Milliseconds(200);
// Between looks for an answer, and between attempts to connect.
constexpr absl::Duration kLookEvery = absl::Milliseconds(20);
constexpr absl::Duration kRedialEvery = absl::Milliseconds(100);
constexpr absl::Duration kLongestFarewell = absl::Seconds(1);
constexpr absl::Duration kRetireAfter = absl::Seconds(5);
// A piece must cross a slow link well within Seat::kLongestSilence, so they grow only on a fast
// one.
constexpr uint64_t kSmallestPiece = 64 << 10;
constexpr uint64_t kLargestPiece = 2 << 20;
constexpr absl::Duration kTimeForAPiece = absl::Milliseconds(50);

}  // namespace

// Writes to one daemon, again from the first unacknowledged letter whenever the stream breaks.
class GrpcCourier::Sender {
 public:
  Sender(const GrpcCourier& courier, Contact to)
      : courier_(courier),
        to_(std::move(to)),
        last_answer_(MonotonicNow()),
        last_message_(last_answer_),
        thread_([this] {
          Run();
          has_ended_ = true;
        }) {}
  ~Sender() { thread_.join(); }

  bool has_ended() const { return has_ended_; }

  void StopBy(absl::Time deadline) {
    MutexLock lock(mu_);
    stop_by_ = deadline;
    changed_.NotifyAll();
  }

  void Send(uint64_t number, failover::Parcel parcel) {
    auto letter = std::make_shared<Outgoing>(number, parcel.text.size(), std::move(parcel));
    letter->parcel.text.resize(PaddedSize(letter->text_size));
    MutexLock lock(mu_);
    outbox_.push_back(std::move(letter));
    changed_.NotifyAll();
  }

  void NoteMessage() {
    MutexLock lock(mu_);
    last_message_ = MonotonicNow();
  }

  void Hurry() {
    MutexLock lock(mu_);
    next_ping_ = absl::InfinitePast();
    changed_.NotifyAll();
  }

  Hearing hearing() const {
    MutexLock lock(mu_);
    return {MonotonicNow() - std::min(last_answer_, last_message_), is_gone_, why_};
  }

 private:
  struct Outgoing {
    uint64_t number;
    uint64_t text_size;
    failover::Parcel parcel;
  };

  bool IsOver() const {
    MutexLock lock(mu_);
    return stop_by_ != absl::InfiniteFuture() &&
           (outbox_.empty() || is_gone_ || MonotonicNow() >= stop_by_);
  }

  void Run() {
    const absl::StatusOr<wire::Address> address = wire::Address::Parse(to_.address);
    if (!address.ok()) return NoteFailure(address.status());
    const auto channel = wire::Dial(*address, courier_.credentials_);
    while (!IsOver()) {
      is_answered_ = false;
      const absl::Status status = Converse(wire::ClientStreams({channel}, kLettersMethod));
      // A connection may break while both ends live, so only a new one that fails tells.
      if (status.ok() || is_answered_) continue;
      NoteFailure(status);
      wire::ClientStreams::Pause(kRedialEvery);
    }
  }

  void NoteFailure(const absl::Status& status) {
    {
      MutexLock lock(mu_);
      why_ = Shorten(std::string(status.message()), /*limit=*/300);
      if (std::exchange(is_gone_, true)) return;
    }
    courier_.listeners_.on_gone();
  }

  absl::Status Converse(wire::ClientStreams&& streams) {
    v1::LettersRequest hello;
    hello.set_format(failover::kLetterFormat);
    hello.set_from(courier_.self_.id);
    hello.set_from_address(courier_.self_.address);
    hello.set_to(to_.id);
    hello.set_wants_answer(true);
    GP_RETURN_IF_ERROR(Write(streams, hello, {}));
    while (!is_answered_ && !IsOver()) GP_RETURN_IF_ERROR(Look(streams, kLookEvery).status());

    for (uint64_t written = 0; !IsOver();) {
      if (const std::shared_ptr<const Outgoing> next = AwaitLetterAfter(written)) {
        GP_RETURN_IF_ERROR(WriteLetter(streams, *next));
        written = next->number;
        continue;
      }
      if (IsPingDue()) GP_RETURN_IF_ERROR(Write(streams, {}, {}));
      for (bool has_more = true; has_more;) {
        GP_ASSIGN_OR_RETURN(has_more, Look(streams, absl::ZeroDuration()));
      }
    }
    return absl::OkStatus();
  }

  // It sleeps here and not in gRPC, from which a new letter could not wake it. Null if none comes
  // before it is time for a ping, or to look for an answer.
  std::shared_ptr<const Outgoing> AwaitLetterAfter(uint64_t written) {
    MutexLock lock(mu_);
    const bool is_stopping = stop_by_ != absl::InfiniteFuture();
    if (is_stopping && !awaits_answer_) next_ping_ = absl::InfinitePast();
    if (outbox_.empty() || outbox_.back()->number <= written) {
      const absl::Duration left = next_ping_ - MonotonicNow();
      changed_.WaitFor(mu_, std::max(awaits_answer_ ? std::min(left, kLookEvery) : left, {}));
    }
    const auto next = std::ranges::upper_bound(outbox_, written, {}, &Outgoing::number);
    return next == outbox_.end() ? nullptr : *next;
  }

  bool IsPingDue() const {
    MutexLock lock(mu_);
    return MonotonicNow() >= next_ping_;
  }

  absl::Status WriteLetter(wire::ClientStreams& streams, const Outgoing& letter) {
    const auto& [text, payload] = letter.parcel;
    const uint64_t size = letter.parcel.size();
    for (uint64_t begin = 0; begin < size;) {
      const uint64_t end = std::min(size, begin + piece_bytes_);
      std::vector<grpc::Slice> slices;
      if (end > text.size())
        slices =
            payload.Slices(std::max(begin, text.size()) - text.size(), end - text.size()).value();
      if (begin < text.size())
        slices.emplace(slices.begin(), text.data() + begin, std::min(end, text.size()) - begin);
      v1::LettersRequest piece;
      piece.set_number(letter.number);
      piece.set_text_size(letter.text_size);
      piece.set_size(size);
      // A letter is kept until it is acknowledged, and large ones must not pile up.
      piece.set_wants_answer(end == size && size >= kSmallestPiece);
      const absl::Time began = MonotonicNow();
      GP_RETURN_IF_ERROR(Write(streams, std::move(piece), std::move(slices)));
      if (end - begin == piece_bytes_) {
        const bool is_fast = MonotonicNow() - began < kTimeForAPiece;
        piece_bytes_ = std::clamp(is_fast ? 2 * piece_bytes_ : piece_bytes_ / 2, kSmallestPiece,
                                  kLargestPiece);
      }
      begin = end;
    }
    return absl::OkStatus();
  }

  // Returns once gRPC has taken it. It is also the ping, if one is due.
  absl::Status Write(wire::ClientStreams& streams, v1::LettersRequest header,
                     std::vector<grpc::Slice> payload) {
    const auto await_writable = [&] {
      while (!streams.is_writable() && !IsOver())
        GP_RETURN_IF_ERROR(Look(streams, kLookEvery).status());
      return streams.is_writable() ? absl::OkStatus() : absl::CancelledError("it is stopping");
    };
    GP_RETURN_IF_ERROR(await_writable());
    if (header.wants_answer() || IsPingDue()) {
      header.set_wants_answer(true);
      awaits_answer_ = true;
      MutexLock lock(mu_);
      next_ping_ = MonotonicNow() + kLetterPingEvery;
    }
    streams.Write(wire::MakeFrame(header, std::move(payload)));
    return await_writable();
  }

  // Whether anything has happened on the stream.
  absl::StatusOr<bool> Look(wire::ClientStreams& streams, absl::Duration timeout) {
    using enum wire::ClientStreams::Event::Kind;
    const wire::ClientStreams::Event event = streams.Next(timeout);
    if (event.kind == kBroken) return event.status;
    if (event.kind != kMessage) return event.kind != kNothing;
    v1::LettersResponse answer;
    GP_RETURN_IF_ERROR(wire::ParseMessage(event.message, answer));
    is_answered_ = true;
    awaits_answer_ = false;
    std::vector<std::shared_ptr<const Outgoing>> delivered;  // Freed after the lock is released.
    MutexLock lock(mu_);
    for (; !outbox_.empty() && outbox_.front()->number <= answer.received(); outbox_.pop_front())
      delivered.push_back(std::move(outbox_.front()));
    last_answer_ = MonotonicNow();
    is_gone_ = false;
    why_.clear();
    return true;
  }

  const GrpcCourier& courier_;
  const Contact to_;

  // These belong to the thread.
  bool is_answered_ = false;  // On the present stream.
  bool awaits_answer_ = false;
  uint64_t piece_bytes_ = kSmallestPiece;

  mutable Mutex mu_;  // Innermost.
  CondVar changed_;
  std::deque<std::shared_ptr<const Outgoing>> outbox_ ABSL_GUARDED_BY(mu_);
  absl::Time next_ping_ ABSL_GUARDED_BY(mu_);
  absl::Time last_answer_ ABSL_GUARDED_BY(mu_);
  absl::Time last_message_ ABSL_GUARDED_BY(mu_);  // On that daemon's own stream.
  bool is_gone_ ABSL_GUARDED_BY(mu_) = false;
  std::string why_ ABSL_GUARDED_BY(mu_);
  absl::Time stop_by_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
  std::atomic<bool> has_ended_ = false;
  std::thread thread_;
};

GrpcCourier::GrpcCourier(Contact self, std::shared_ptr<wire::Credentials> credentials,
                         Listeners listeners)
    : self_(std::move(self)),
      credentials_(std::move(credentials)),
      listeners_(std::move(listeners)) {}

GrpcCourier::~GrpcCourier() { Stop(); }

void GrpcCourier::Stop() {
  std::vector<std::unique_ptr<Sender>> senders;  // Joined after the lock is released.
  MutexLock lock(mu_);
  has_stopped_ = true;
  senders.swap(retired_);
  for (auto& [id, sender] : std::exchange(senders_, {})) {
    sender->StopBy(MonotonicNow() + kLongestFarewell);
    senders.push_back(std::move(sender));
  }
}

GrpcCourier::Sender* GrpcCourier::SenderTo(const Contact& to) {
  if (has_stopped_) return nullptr;
  std::unique_ptr<Sender>& sender = senders_[to.id];
  if (sender == nullptr) sender = std::make_unique<Sender>(*this, to);
  return sender.get();
}

uint64_t GrpcCourier::Send(const Contact& to, const failover::Letter& letter) {
  failover::Parcel parcel = failover::Pack(letter);
  const uint64_t size = parcel.size();
  MutexLock lock(mu_);
  if (Sender* sender = SenderTo(to)) sender->Send(++numbers_[to.id].sent, std::move(parcel));
  return size;
}

failover::Courier::Hearing GrpcCourier::Listen(const Contact& to) {
  MutexLock lock(mu_);
  const Sender* sender = SenderTo(to);
  return sender != nullptr ? sender->hearing() : Hearing();
}

void GrpcCourier::Keep(const std::set<uint64_t>& ids) {
  MutexLock lock(mu_);
  std::erase_if(retired_, std::mem_fn(&Sender::has_ended));
  for (auto next = senders_.begin(); next != senders_.end();) {
    const auto one = next++;
    if (ids.contains(one->first) || one->second->hearing().silence < kRetireAfter) continue;
    one->second->StopBy(absl::InfinitePast());
    retired_.push_back(std::move(senders_.extract(one).mapped()));
  }
}

uint64_t GrpcCourier::Hear(const Contact& from) {
  MutexLock lock(mu_);
  if (Sender* sender = SenderTo(from)) sender->NoteMessage();
  return numbers_[from.id].received;
}

void GrpcCourier::Deliver(const Contact& from, uint64_t number, failover::Letter letter) {
  // Under the lock, since a stream that is thought broken may still be delivering.
  MutexLock lock(mu_);
  if (number <= numbers_[from.id].received) return;
  numbers_[from.id].received = number;
  listeners_.on_letter(from, std::move(letter));
}

void GrpcCourier::OnClosed(const Contact& from) {
  MutexLock lock(mu_);
  if (Sender* sender = SenderTo(from)) sender->Hurry();
}

}  // namespace gradpool::server
