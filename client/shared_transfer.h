// One request and its response, as far as they go through shared memory.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "client/shared_memory.h"
#include "client/shared_tensors.h"
#include "gradpool/v1/service.pb.h"
#include "wire/frames/payload.h"

namespace gradpool::client {

// Unless the server says that it has finished with them, the segments that it was told of are never
// used again. So a call that is given up can neither be torn nor overwrite a later result.
class SharedTransfer {
 public:
  // Sets the header's fields that concern shared memory, and puts the payload there if it can.
  // The inbox has room for at least `expected_bytes`.
  SharedTransfer(SharedMemory& memory, const wire::PayloadWriter& payload, uint64_t expected_bytes,
                 v1::ExchangeRequest& header);
  ~SharedTransfer();
  SharedTransfer(const SharedTransfer&) = delete;
  SharedTransfer& operator=(const SharedTransfer&) = delete;

  // For the frame that has the response or the failure. Returns the response's payload if that is
  // in shared memory, and otherwise null.
  absl::StatusOr<std::shared_ptr<std::byte>> OnAnswer(const v1::ExchangeResponse& frame);

 private:
  void Stage(const wire::PayloadWriter& payload, v1::ExchangeRequest& header);
  // The extent that has `size` bytes from the start of a piece, if the server can read them where
  // they lie: in gradient buffers, or in one of its own results. Otherwise its segment is 0.
  v1::Extent FindInPlace(const wire::PayloadWriter::Piece& piece, uint64_t size);
  bool FindInBuffers(const std::byte* data, v1::Extent& extent);
  void FindInResults(const std::byte* data, v1::Extent& extent);

  SharedMemory& memory_;
  const std::shared_ptr<SegmentPool> pool_;
  bool wants_offer_ = false;
  const bool is_lookup_;
  std::string call_;  // By which the size of its response is remembered.

  // While the server may use them.
  std::shared_ptr<SegmentPool::Rental> staging_;
  std::vector<std::shared_ptr<SharedBuffer>> buffers_;
  uint64_t last_buffer_id_ = 0;
  std::vector<std::shared_ptr<std::byte>> results_;
  std::shared_ptr<SegmentPool::Rental> inbox_;
};

}  // namespace gradpool::client
