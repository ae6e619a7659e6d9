// The messages of an Exchange, read and written so that the payload skips protobuf's copies. On the
// wire they are ordinary protobuf.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

namespace google::protobuf {
class MessageLite;
}

namespace gradpool::wire {

// `header`, whose own payload field is empty, followed by `payload` as that field.
grpc::ByteBuffer MakeFrame(const google::protobuf::MessageLite& header,
                           std::vector<grpc::Slice> payload = {});

// A message that has no payload field. InvalidArgument if it is malformed.
absl::Status ParseMessage(const grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message);

// The payload field of one frame, still in gRPC's memory: in many pieces, aligned to nothing.
class Chunk {
 public:
  // Not copyable, because a tiny slice holds its bytes inside itself, where `pieces_` points.
  Chunk() = default;
  Chunk(Chunk&&) = default;
  Chunk& operator=(Chunk&&) = default;

  // Parses every other field into `header`. InvalidArgument if the frame is malformed.
  static absl::StatusOr<Chunk> Parse(const grpc::ByteBuffer& frame,
                                     google::protobuf::MessageLite& header);

  uint64_t size() const { return size_; }
  void CopyTo(std::byte* out, bool past_caches = false) const;

 private:
  std::vector<grpc::Slice> slices_;
  std::vector<std::span<const uint8_t>> pieces_;
  uint64_t size_ = 0;
};

// Gathers chunks into one aligned buffer.
class PayloadBuffer {
 public:
  // ResourceExhausted if the system has no such memory.
  static absl::StatusOr<PayloadBuffer> Allocate(uint64_t size);

  // In memory from elsewhere.
  PayloadBuffer(std::shared_ptr<std::byte> data, uint64_t size)
      : data_(std::move(data)), size_(size) {}

  // InvalidArgument if the chunk runs past the end.
  absl::Status Append(const Chunk& chunk);

  // For one that is written in place, in any order.
  std::byte* data() { return data_.get(); }
  void NoteFilled(uint64_t bytes) { filled_ += bytes; }

  uint64_t size() const { return size_; }
  uint64_t filled() const { return filled_; }
  bool is_whole() const { return filled_ == size_; }
  std::shared_ptr<std::byte> Release() { return std::move(data_); }

 private:
  std::shared_ptr<std::byte> data_;
  uint64_t size_ = 0;
  uint64_t filled_ = 0;
};

}  // namespace gradpool::wire
