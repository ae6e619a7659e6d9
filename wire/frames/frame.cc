#include "wire/frames/frame.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/message_lite.h>

#include <algorithm>
#include <mutex>
#include <new>
#include <optional>
#include <string>

#include "base/memory/buffer.h"
#include "base/memory/copy.h"
#include "base/status.h"
#include "base/text/text.h"

namespace gradpool::wire {
namespace {

using google::protobuf::io::CodedOutputStream;

enum WireType { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2, kFixed32 = 5 };
constexpr uint32_t kPayloadTag = 15 << 3 | kLengthDelimited;
// From this size on, glibc's habit of returning gRPC's buffers to the kernel costs real time.
constexpr uint64_t kLargePayload = 256 << 10;

absl::Status Malformed(const google::protobuf::MessageLite& message) {
  return InvalidArgument("a message is not a valid %s; its names and keys must be UTF-8",
                         std::string(message.GetTypeName()));
}

// Reads across the boundaries of slices.
class Cursor {
 public:
  explicit Cursor(const std::vector<grpc::Slice>& slices) : slices_(slices) {}

  bool AtEnd() {
    while (index_ < slices_.size() && offset_ == slices_[index_].size()) ++index_, offset_ = 0;
    return index_ == slices_.size();
  }

  // Passes the next `count` bytes to `sink`, piece by piece. False if there are fewer.
  template <typename Sink>
  bool Take(uint64_t count, Sink sink) {
    while (count > 0) {
      if (AtEnd()) return false;
      const size_t size = std::min<uint64_t>(count, slices_[index_].size() - offset_);
      sink(std::span(slices_[index_].begin() + offset_, size));
      offset_ += size;
      count -= size;
    }
    return true;
  }

  bool Copy(uint64_t count, std::string& out) {
    return Take(count, [&](auto piece) {
      out.append(reinterpret_cast<const char*>(piece.data()), piece.size());
    });
  }

  // Also copies the varint's bytes.
  std::optional<uint64_t> Varint(std::string& out) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && Copy(1, out); shift += 7) {
      const auto byte = static_cast<uint8_t>(out.back());
      value |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return value;
    }
    return std::nullopt;
  }

 private:
  const std::vector<grpc::Slice>& slices_;
  size_t index_ = 0;
  size_t offset_ = 0;
};

bool CopyValue(uint64_t tag, Cursor& cursor, std::string& out) {
  switch (tag & 7) {
    case kVarint:
      return cursor.Varint(out).has_value();
    case kFixed64:
      return cursor.Copy(8, out);
    case kFixed32:
      return cursor.Copy(4, out);
    case kLengthDelimited: {
      const std::optional<uint64_t> length = cursor.Varint(out);
      return length && cursor.Copy(*length, out);
    }
    default:
      return false;
  }
}

}  // namespace

grpc::ByteBuffer MakeFrame(const google::protobuf::MessageLite& header,
                           std::vector<grpc::Slice> payload) {
  uint64_t payload_size = 0;
  for (const grpc::Slice& slice : payload) payload_size += slice.size();
  const size_t prefix_size =
      payload.empty() ? 0 : 1 + CodedOutputStream::VarintSize64(payload_size);
  grpc_slice bytes = grpc_slice_malloc(header.ByteSizeLong() + prefix_size);
  uint8_t* at = header.SerializeWithCachedSizesToArray(GRPC_SLICE_START_PTR(bytes));
  if (!payload.empty()) {
    at = CodedOutputStream::WriteTagToArray(kPayloadTag, at);
    at = CodedOutputStream::WriteVarint64ToArray(payload_size, at);
  }
  GP_CHECK(at == GRPC_SLICE_END_PTR(bytes));
  payload.emplace(payload.begin(), bytes, grpc::Slice::STEAL_REF);
  return {payload.data(), payload.size()};
}

absl::Status ParseMessage(const grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message) {
  grpc::Slice bytes;
  if (buffer.DumpToSingleSlice(&bytes).ok() &&
      message.ParseFromArray(bytes.begin(), static_cast<int>(bytes.size()))) {
    return absl::OkStatus();
  }
  return Malformed(message);
}

absl::StatusOr<Chunk> Chunk::Parse(const grpc::ByteBuffer& frame,
                                   google::protobuf::MessageLite& header) {
  Chunk chunk;
  if (!frame.Dump(&chunk.slices_).ok()) return Malformed(header);
  Cursor cursor(chunk.slices_);
  std::string others;
  while (!cursor.AtEnd()) {
    const size_t field_begin = others.size();
    const std::optional<uint64_t> tag = cursor.Varint(others);
    if (tag != kPayloadTag) {
      if (!tag || !CopyValue(*tag, cursor, others)) return Malformed(header);
      continue;
    }
    // As in protobuf, the last of several payload fields wins.
    chunk.pieces_.clear();
    const std::optional<uint64_t> size = cursor.Varint(others);
    if (!size || !cursor.Take(*size, [&](auto piece) { chunk.pieces_.push_back(piece); })) {
      return Malformed(header);
    }
    chunk.size_ = *size;
    others.resize(field_begin);
  }
  if (!header.ParseFromString(others)) return Malformed(header);
  return chunk;
}

void Chunk::CopyTo(std::byte* out, bool past_caches) const {
  for (const auto& piece : pieces_) {
    CopyBytes(out, reinterpret_cast<const std::byte*>(piece.data()), piece.size(), past_caches);
    out += piece.size();
  }
}

absl::StatusOr<PayloadBuffer> PayloadBuffer::Allocate(uint64_t size) {
  static std::once_flag tuned;
  if (size >= kLargePayload) std::call_once(tuned, KeepFreedHeapMemory);
  try {
    if (size > PTRDIFF_MAX) throw std::bad_alloc();
    return PayloadBuffer(size > 0 ? AllocateBuffer(size) : nullptr, size);
  } catch (const std::bad_alloc&) {
    return Failure(absl::StatusCode::kResourceExhausted, "the system has no %s for a payload",
                   FormatBytes(size));
  }
}

absl::Status PayloadBuffer::Append(const Chunk& chunk) {
  if (chunk.size() > size_ - filled_) {
    return InvalidArgument("payload_size is %d, but %d bytes came", size_, filled_ + chunk.size());
  }
  chunk.CopyTo(data_.get() + filled_, /*past_caches=*/size_ >= kTooLargeForCaches);
  filled_ += chunk.size();
  return absl::OkStatus();
}

}  // namespace gradpool::wire
