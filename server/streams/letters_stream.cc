// The Letters stream: what another daemon of the cluster writes to this one's member.
#include <memory>
#include <optional>
#include <utility>

#include "gradpool/v1/cluster.pb.h"
#include "server/failover/packing.h"
#include "server/network/courier.h"
#include "server/streams/stream.h"
#include "wire/frames/frame.h"

namespace gradpool::server {
namespace {

constexpr absl::Duration kLongestQuiet = absl::Milliseconds(400);

class LettersStream final : public Stream {
 public:
  using Stream::Stream;

 private:
  void Begin() override {
    if (daemon().courier != nullptr) return ReadNext();
    Finish(FailedPrecondition("it was started without --etcd"));
  }

  void ReadNext() {
    Read([this](const grpc::ByteBuffer* frame) {
      if (frame == nullptr) return Finish(absl::OkStatus());
      ReadNext();  // So that the next piece arrives while this one is copied.
      if (const absl::Status status = OnFrame(*frame); !status.ok()) Finish(status);
    });
  }

  absl::Status OnFrame(const grpc::ByteBuffer& frame) {
    if (!is_open()) return absl::OkStatus();
    v1::LettersRequest piece;
    GP_ASSIGN_OR_RETURN(const wire::Chunk chunk, wire::Chunk::Parse(frame, piece));
    if (from_.id == 0) GP_RETURN_IF_ERROR(Greet(piece));
    if (piece.number() != 0) GP_RETURN_IF_ERROR(Add(piece, chunk));
    received_ = daemon().courier->Hear(from_);
    // Also unasked, since on a slow link a ping may be long in coming behind a letter.
    owes_answer_ |= piece.wants_answer() || Now() - last_answer_ > kLongestQuiet;
    Answer();
    return absl::OkStatus();
  }

  absl::Status Greet(const v1::LettersRequest& hello) {
    if (hello.to() != daemon().courier->id() || hello.from() == 0)
      return absl::NotFoundError("another daemon has its address now");
    if (hello.format() != failover::kLetterFormat) {
      return FailedPrecondition(
          "its release speaks failover protocol %d, and not %d; upgrade all daemons together",
          failover::kLetterFormat, hello.format());
    }
    from_ = {hello.from(), hello.from_address()};
    return absl::OkStatus();
  }

  absl::Status Add(const v1::LettersRequest& piece, const wire::Chunk& chunk) {
    if (!letter_) {
      GP_ASSIGN_OR_RETURN(letter_, wire::PayloadBuffer::Allocate(piece.size()));
    }
    GP_RETURN_IF_ERROR(letter_->Append(chunk));
    if (!letter_->is_whole()) return absl::OkStatus();
    const uint64_t size = letter_->size();
    const uint64_t begin = PaddedSize(piece.text_size());
    if (piece.text_size() > size || begin > size) return InvalidArgument("a letter is cut short");
    const std::shared_ptr<std::byte> bytes = std::exchange(letter_, std::nullopt)->Release();
    GP_ASSIGN_OR_RETURN(
        failover::Letter letter,
        failover::Unpack({reinterpret_cast<const char*>(bytes.get()), piece.text_size()},
                         {std::shared_ptr<std::byte>(bytes, bytes.get() + begin), size - begin}));
    daemon().courier->Deliver(from_, piece.number(), std::move(letter));
    return absl::OkStatus();
  }

  void Answer() {
    if (is_writing() || !std::exchange(owes_answer_, false)) return;
    last_answer_ = Now();
    v1::LettersResponse answer;
    answer.set_received(received_);
    Write(wire::MakeFrame(answer), [this] { Answer(); });
  }

  void OnClosed() override {
    if (from_.id != 0) daemon().courier->OnClosed(from_);
  }

  failover::Contact from_;
  std::optional<wire::PayloadBuffer> letter_;  // While it is arriving.
  uint64_t received_ = 0;
  bool owes_answer_ = false;
  absl::Time last_answer_;
};

}  // namespace

std::shared_ptr<Stream> NewLettersStream(Daemon& daemon, OpenStreams& streams) {
  return std::make_shared<LettersStream>(daemon, streams);
}

}  // namespace gradpool::server
