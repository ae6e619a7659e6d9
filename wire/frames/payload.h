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
#include "base/memory/loan.h"
#include "base/threads/executor.h"
#include "gradpool/tensor.h"
#include "gradpool/v1/tensor.pb.h"

namespace gradpool::wire {

template <typename Message>
using MessageMap = google::protobuf::Map<std::string, Message>;

// The 16-bit type in which float32 is to travel, if any.
using Rounding = std::optional<DType>;

v1::DataType Encode(DType dtype);
absl::StatusOr<DType> Decode(v1::DataType dtype);

// Only the dtype and the shape.
void EncodeOutline(const Tensor& tensor, v1::Tensor& message);
absl::StatusOr<Tensor> DecodeOutline(const v1::Tensor& message);

// Where a tensor of `bytes` goes in a payload that so far ends at `end`.
uint64_t NextOffset(uint64_t end, uint64_t bytes);

// The most that the answer to a lookup of `ids` takes in a payload, if its rows take `rows_bytes`.
uint64_t MostBytesOfLookup(const NamedTensors& ids, uint64_t rows_bytes);

// Lays tensors out in a payload, without copying them. Copies of a writer share the tensors.
class PayloadWriter {
 public:
  // A unary call has no payload, and gets the elements copied into its messages.
  enum class Mode { kPayload, kInline };

  // One tensor's elements.
  struct Piece {
    uint64_t offset;
    const std::byte* data;
    uint64_t size;  // In the payload.
    Rounding rounding;
  };

  explicit PayloadWriter(Mode mode = Mode::kPayload) : mode_(mode) {}

  // The tensors will not be held, but read under `loan`. Call this before any Put.
  void Borrow(Loan loan) { loan_ = std::move(loan); }

  // `rounding` is ignored for a tensor that is not float32, or that would overflow float16.
  void Put(const Tensor& tensor, v1::Tensor& message, Rounding rounding = {});
  void Put(const IndexedSlices& slices, v1::IndexedSlices& message, Rounding rounding = {});
  void Put(const Tensor& tensor, v1::Gradient& message);
  void Put(const IndexedSlices& slices, v1::Gradient& message);
  void Put(const Gradient& gradient, v1::Gradient& message);
  template <typename Value, typename Message>
  void Put(const std::map<std::string, Value>& values, MessageMap<Message>& messages) {
    for (const auto& [name, value] : values) Put(value, messages[name]);
  }
  // Requires kPayload, and that no other Put comes between those for one list.
  void Put(const std::string& name, const Tensor& tensor, v1::TensorList& list,
           Rounding rounding = {});

  // Fails if an outline was put, or too much for a unary call.
  const absl::Status& status() const { return status_; }
  Mode mode() const { return mode_; }
  uint64_t size() const { return size_; }
  const std::vector<Piece>& pieces() const { return pieces_; }

  // These give bytes [begin, end) of the payload, cut at even offsets, unless the loan has been
  // taken back. The slices keep their memory alive. CopyTo skips a tensor that is in its place.
  std::optional<std::vector<grpc::Slice>> Slices(uint64_t begin, uint64_t end) const;
  bool CopyTo(uint64_t begin, uint64_t end, std::byte* out, Executor& executor,
              bool past_caches = false) const;

 private:
  // Returns the offset of a tensor that has elements.
  uint64_t Append(const Tensor& tensor, Rounding rounding);
  bool HasElements(const Tensor& tensor);
  Grip TakeGrip() const { return loan_ ? loan_() : Grip{tensors_, /*lasting=*/true}; }
  std::vector<Piece>::const_iterator FirstPieceAfter(uint64_t offset) const;
  void Fill(uint64_t begin, uint64_t end, std::byte* out, bool past_caches = false) const;

  Mode mode_;
  absl::Status status_;
  uint64_t size_ = 0;
  uint64_t inline_size_ = 0;
  std::vector<Piece> pieces_;
  std::shared_ptr<std::vector<Tensor>> tensors_;
  Loan loan_;
};

// A payload that lies in a client's memory, which may change at any time.
struct LentPayload {
  struct Extent {
    uint64_t end;  // In the payload. It begins where the one before it ends.
    const std::byte* data;
    std::shared_ptr<const void> owner;
  };

  uint64_t size() const { return extents.empty() ? 0 : extents.back().end; }
  void CopyTo(uint64_t begin, uint64_t end, std::byte* out) const;
  // Null unless those bytes are in one extent.
  const std::byte* Find(uint64_t begin, uint64_t end) const;

  std::vector<Extent> extents;
};

// Makes tensors that are views of a payload. A malformed message is InvalidArgument.
class PayloadReader {
 public:
  PayloadReader() = default;
  // If `data` is null the payload has yet to arrive, and its tensors are outlines.
  PayloadReader(std::shared_ptr<std::byte> data, uint64_t size)
      : data_(std::move(data)), size_(size) {}
  // Floats are borrowed. Other tensors are copied, since they are checked once and then trusted.
  explicit PayloadReader(std::shared_ptr<const LentPayload> lent)
      : lent_(std::move(lent)), size_(lent_->size()) {}

  bool is_preview() const { return size_ > 0 && !data_ && !lent_; }
  bool is_lent() const { return lent_ != nullptr; }

  // Each message may be read once, because tensors must not overlap.
  absl::StatusOr<Tensor> Get(const v1::Tensor& message);
  absl::StatusOr<IndexedSlices> Get(const v1::IndexedSlices& message);
  absl::StatusOr<Gradient> Get(const v1::Gradient& message);
  absl::StatusOr<NamedTensors> Get(const MessageMap<v1::Tensor>& messages);
  absl::StatusOr<NamedGradients> Get(const MessageMap<v1::Gradient>& messages);
  // For NamedTensors and NamedGradients.
  template <typename Named>
  absl::StatusOr<Named> Get(const v1::TensorList& list);

 private:
  absl::Status CheckPlace(DType dtype, const Shape& shape, uint64_t offset, uint64_t bytes) const;
  // Whether no other tensor lies there.
  bool Claim(uint64_t begin, uint64_t end);
  Tensor View(DType dtype, Shape shape, uint64_t offset, uint64_t bytes) const;

  std::shared_ptr<std::byte> data_;
  std::shared_ptr<const LentPayload> lent_;
  uint64_t size_ = 0;
  std::map<uint64_t, uint64_t> taken_;  // From begin to end.
};

}  // namespace gradpool::wire
