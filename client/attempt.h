// One sending of a call.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "client/lane_streams.h"
#include "client/shared_transfer.h"
#include "wire/frames/frame.h"

namespace gradpool::client {

inline constexpr absl::Duration kCheckEvery = absl::Milliseconds(100);

// One call, over all its attempts.
struct Progress {
  struct Part {
    v1::ExchangeRequest header;
    v1::Call* call;  // In the header.
    wire::PayloadWriter payload;
    ResultRoom room;
  };

  const std::vector<Peer>& peers;
  std::vector<Part> parts;  // One for each peer.
  const Watcher& watcher;
  absl::Time deadline;
  absl::Time next_check;
  uint64_t chunk_size;
  std::optional<absl::Time> last_known_unanswered;
};

// Sends a call's parts down a lane's streams, all at once, and gathers their answers.
class Attempt {
 public:
  enum class Retry { kNo, kAtOnce, kWhenConnected, kWhenReady };

  Attempt(LaneStreams& streams, Progress& progress)
      : streams_(streams), progress_(progress), in_flight_(progress.parts.size()) {}

  absl::StatusOr<std::vector<Answer>> Run();

  Retry retry() const { return retry_; }
  // Whether the streams can carry another call.
  bool streams_are_sound() const { return streams_are_sound_; }
  // After a success: the most payload that went one way on one stream.
  uint64_t most_bytes() const { return most_bytes_; }

 private:
  // One part, there and back.
  struct PartInFlight {
    bool is_answered() const { return body && body->is_whole(); }

    std::optional<uint64_t> sent;  // Of the payload. No value before the header.
    bool is_piped = false;
    bool has_room = false;  // The server needs to reserve no more memory for it.
    v1::AnyResponse response;
    std::optional<wire::PayloadBuffer> body;
    std::unique_ptr<SharedTransfer> shared;
  };

  absl::StatusOr<std::vector<Answer>> SendAndGather();
  absl::Status OnBroken(const wire::ClientStreams::Event& event);
  bool IsAnswered() const;
  void WriteWhatCanGo(absl::Time now);
  void WriteHeader(size_t index, absl::Time now);
  absl::Status OnFrame(size_t index, const grpc::ByteBuffer& bytes, absl::Time now);
  absl::Status OnResponse(size_t index, v1::ExchangeResponse& frame);
  absl::Status OnFailure(size_t index, const v1::Failure& failure);
  absl::Status TimedOut() const;

  LaneStreams& streams_;
  Progress& progress_;
  std::vector<PartInFlight> in_flight_;
  Retry retry_ = Retry::kNo;
  bool streams_are_sound_ = false;
  uint64_t most_bytes_ = 0;
};

}  // namespace gradpool::client
