// Tensors to and from messages. Their elements travel apart, in one payload for the whole call.
#pragma once

#include <grpcpp/support/slice.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/loan.h"
#include "gradpool/tensor.h"
#include "gradpool/v1/tensor.pb.h"

namespace gradpool::wire {

template <typename Message>
using MessageMap = google::protobuf::Map<std::string, Message>;

v1::DataType Encode(DType dtype);
absl::StatusOr<DType> Decode(v1::DataType dtype);

// Only the dtype and the shape.
void EncodeOutline(const Tensor& tensor, v1::Tensor& message);
absl::StatusOr<Tensor> DecodeOutline(const v1::Tensor& message);

// Lays tensors out in a payload, without copying them. Copies of a writer share the tensors.
class PayloadWriter {
 public:
  // A unary call has no payload, and gets the elements copied into its messages.
  enum class Mode { kPayload, kInline };

  explicit PayloadWriter(Mode mode = Mode::kPayload) : mode_(mode) {}

  // The tensors will not be held, but read under `loan`. Call this before any Put.
  void Borrow(Loan loan) { loan_ = std::move(loan); }

  void Put(const Tensor& tensor, v1::Tensor& message);
  void Put(const IndexedSlices& slices, v1::IndexedSlices& message);
  void Put(const Tensor& tensor, v1::Gradient& message);
  void Put(const IndexedSlices& slices, v1::Gradient& message);
  void Put(const Gradient& gradient, v1::Gradient& message);
  template <typename Value, typename Message>
  void Put(const std::map<std::string, Value>& values, MessageMap<Message>& messages) {
    for (const auto& [name, value] : values) Put(value, messages[name]);
  }

  // Fails if an outline was put, or too much for a unary call.
  const absl::Status& status() const { return status_; }
  uint64_t size() const { return size_; }

  // Bytes [begin, end) of the payload, as slices that keep their memory alive. No value if the loan
  // has been taken back.
  std::optional<std::vector<grpc::Slice>> Slices(uint64_t begin, uint64_t end) const;

 private:
  struct Segment {
    uint64_t offset;
    const std::byte* data;
    uint64_t size;
  };

  Mode mode_;
  absl::Status status_;
  uint64_t size_ = 0;
  uint64_t inline_size_ = 0;
  std::vector<Segment> segments_;
  std::shared_ptr<std::vector<Tensor>> tensors_;
  Loan loan_;
};

// Makes tensors that are views of a payload. A malformed message is InvalidArgument.
class PayloadReader {
 public:
  PayloadReader() = default;
  // If `data` is null the payload has yet to arrive, and its tensors are outlines.
  PayloadReader(std::shared_ptr<std::byte> data, uint64_t size)
      : data_(std::move(data)), size_(size) {}

  // Each message may be read once, because tensors must not overlap.
  absl::StatusOr<Tensor> Get(const v1::Tensor& message);
  absl::StatusOr<IndexedSlices> Get(const v1::IndexedSlices& message);
  absl::StatusOr<Gradient> Get(const v1::Gradient& message);
  absl::StatusOr<NamedTensors> Get(const MessageMap<v1::Tensor>& messages);
  absl::StatusOr<NamedGradients> Get(const MessageMap<v1::Gradient>& messages);

 private:
  absl::StatusOr<Tensor> View(const Tensor& outline, uint64_t offset);

  std::shared_ptr<std::byte> data_;
  uint64_t size_ = 0;
  std::map<uint64_t, uint64_t> taken_;  // From begin to end.
};

}  // namespace gradpool::wire
