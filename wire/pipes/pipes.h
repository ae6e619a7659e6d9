// A stream's pipes, over which a large payload is spread. The kernel copies it straight from the
// sender's tensors and into the receiver's buffer, and no one connection limits its rate.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "wire/frames/frame.h"
#include "wire/frames/payload.h"
#include "wire/pipes/pipe.h"

namespace gradpool::wire {

// They carry one payload at a time, in either direction. Each chunk names its call's number, so
// what is left of a payload that was given up is skipped when the next comes. Not thread-safe.
class Pipes {
 public:
  static constexpr size_t kCount = 6;
  static constexpr uint32_t kChunkBytes = 256 << 10;

  // Any beyond kCount is closed.
  void Add(std::unique_ptr<Pipe> pipe);
  // Whether all are there and greeted, as Send and Receive require.
  bool is_open() const;

  // These only begin a transfer, which Move carries out. The buffer must last until that ends.
  void Send(uint64_t call, PayloadWriter payload);
  void Receive(uint64_t call, PayloadBuffer& buffer);
  // Ends any transfer, and lets go of its payload.
  void Stop();

  // Goes on with the greetings or the transfer, by at most a chunk on each pipe. False if nothing
  // moved, and it is time to wait for one of the `awaited`. Aborted if the payload's loan has been
  // taken back, and after any other failure the pipes are of no more use.
  absl::StatusOr<bool> Move();
  std::vector<const Pipe*> awaited() const;
  std::vector<const Pipe*> all() const;

  bool is_sending() const { return outgoing_.has_value(); }
  bool is_receiving() const { return incoming_ != nullptr; }
  // Of the last payload, to within a chunk on each pipe.
  uint64_t sent() const { return sent_; }

 private:
  struct ChunkHeader {
    uint64_t call;
    uint32_t index;
    uint32_t size;
  };

  // A pipe, and the chunks that are partway through it.
  struct Way {
    std::unique_ptr<Pipe> pipe;
    std::deque<grpc::Slice> unsent;
    size_t sent_of_first = 0;
    bool is_wanted_out = false;  // The chunk in `unsent` is of the present transfer.
    ChunkHeader arriving = {};
    size_t received = 0;  // Of the header, and then of its chunk too.
    bool is_wanted_in = false;
    bool has_ended = false;  // Between two chunks.
  };

  absl::StatusOr<bool> SendOn(Way& way);
  absl::Status LoadNextChunk(Way& way);
  absl::StatusOr<bool> ReceiveOn(Way& way);
  absl::Status CheckArriving(Way& way);
  bool HasMoreToSend(const Way& way) const;

  std::vector<Way> ways_;
  uint64_t call_ = 0;
  std::optional<PayloadWriter> outgoing_;
  uint64_t sent_ = 0;
  PayloadBuffer* incoming_ = nullptr;
  std::vector<bool> has_come_;  // By the chunk's index.
};

}  // namespace gradpool::wire
