// What a lane sends its frames down: its streams, their pipes and, to a lone server on this host, a
// shortcut.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "client/lane.h"
#include "client/lane_pipes.h"
#include "wire/network/client_streams.h"
#include "wire/shared_memory/shortcut.h"

namespace gradpool::client {

// As wire::ClientStreams. Not thread-safe.
class LaneStreams {
 public:
  // The peers must outlive it.
  explicit LaneStreams(const std::vector<Peer>& peers);

  bool is_writable(size_t stream) const { return streams_.is_writable(stream); }
  // It also moves what is in the pipes, and may then return early with no event.
  wire::ClientStreams::Event Next(absl::Duration timeout);
  wire::ClientStreams::Event FindMove(absl::Duration silence) { return streams_.FindMove(silence); }

  // As LanePipes::Prepare.
  void PreparePipes(size_t stream, uint64_t payload_size, absl::Time deadline);
  LanePipes& pipes(size_t stream) { return pipes_[stream]; }

  // Each requires is_writable. `is_whole` if no chunk is to follow.
  void WriteHeader(v1::ExchangeRequest& header, std::vector<grpc::Slice> payload, bool is_whole,
                   size_t stream);
  void WriteChunk(std::vector<grpc::Slice> payload, size_t stream);
  // For the frame that has a call's response or failure.
  void OnAnswer(const v1::ExchangeResponse& frame);

  // Lets the server free a take's result now, and not at the lane's next call.
  void Acknowledge();

 private:
  // Returns the id that the server is to be told, or 0.
  uint64_t OpenShortcut();
  wire::ClientStreams::Event NextBesidePipes(absl::Duration timeout);

  const std::vector<Peer>& peers_;
  wire::ClientStreams streams_;

  std::deque<LanePipes> pipes_;  // One for each stream.
  absl::Time pipes_moved_;
  // A stream that has ended, while its pipes may still hold the rest of its last answer.
  std::optional<wire::ClientStreams::Event> broken_;

  bool has_tried_ = false;
  std::shared_ptr<const wire::Shortcut> shortcut_;
  bool is_agreed_ = false;
  // A frame on the stream may be unread, and one on the shortcut must not overtake it.
  bool stream_is_busy_ = false;
  bool is_on_shortcut_ = false;  // The call in progress.
};

}  // namespace gradpool::client
