// Calls, one at a time, that survive a broken connection.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gradpool/v1/service.pb.h"
#include "spec/placement.h"
#include "wire/frames/payload.h"

namespace gradpool::wire {
class Channel;
}

namespace gradpool::client {

class LaneStreams;
class PipeHistory;
class SegmentPool;
class SharedMemory;

// Where a response is to lie.
struct ResultRoom {
  uint64_t expected_bytes = 0;       // So that even the first has an inbox.
  std::shared_ptr<SegmentPool> own;  // For one that comes over the network, for an Overlay.
};

struct Request {
  v1::AnyRequest message;
  wire::PayloadWriter payload;
  // For a call whose answer must not be lost. If it ends with no word from the server, the next
  // call with this key goes out as its retry, and so collects whatever it was served.
  std::string resume_key;
  // It goes whole to shard 0, even if its method is one that is split.
  bool is_whole = false;
  ResultRoom room;
};

struct Answer {
  v1::AnyResponse message;
  wire::PayloadReader payload;
};

struct Peer {
  std::shared_ptr<wire::Channel> channel;
  std::string name;  // "the server at HOST:PORT", or "shard 2 at HOST:PORT".
  Shard shard;
  std::shared_ptr<SharedMemory> memory;  // Null unless the transport allows shared memory.
  std::shared_ptr<PipeHistory> pipes;    // Null if the transport is gRPC alone.
};

// What a call in progress needs from its client.
struct Watcher {
  absl::Duration timeout;
  std::function<absl::Status()> check;  // A failure ends the call. Asked ten times a second.
  std::function<void(const std::string&)> warn;
  std::function<void(absl::Duration)> pause;  // Before another attempt. It may end early.
  std::atomic<uint64_t>& chunk_size;          // What suits the link, as calls have found it.
};

// An Exchange stream to one server, or to every shard of a cluster, with an identity that outlives
// it. A call that loses a stream is sent again, all of it, under the same identity, so the server
// can give it the first one's answer. Not thread-safe.
class Lane {
 public:
  explicit Lane(std::vector<Peer> peers);
  ~Lane();

  // Takes a request for each peer. Returns an answer from each, or from shard 0 alone if it needed
  // no payload to decide. If `resume`, it is sent as another attempt of the lane's last call.
  absl::StatusOr<std::vector<Answer>> Call(std::vector<Request> requests, const Watcher& watcher,
                                           bool resume);

  // Whether the last call may have reached the server, and yet was not answered.
  bool is_in_doubt() const { return in_doubt_; }

 private:
  void Reconnect();

  const std::vector<Peer> peers_;
  const uint64_t id_;
  uint64_t sequence_ = 0;
  uint32_t attempt_ = 0;
  bool in_doubt_ = false;
  std::unique_ptr<LaneStreams> streams_;
};

}  // namespace gradpool::client
