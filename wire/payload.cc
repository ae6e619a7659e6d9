#include "wire/payload.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/buffer.h"
#include "base/status.h"
#include "base/text.h"
#include "wire/limits.h"

namespace gradpool::wire {
namespace {

static_assert(std::endian::native == std::endian::little, "elements travel as they lie in memory");

// Below this, copying is cheaper than a slice of its own, and alignment is not worth padding.
constexpr uint64_t kSmallBytes = 1024;
constexpr uint64_t kSmallChunk = 16 << 10;
constexpr std::byte kPadding[kBufferAlignment] = {};

grpc::Slice Lend(const std::byte* data, size_t size, std::shared_ptr<const void> owner) {
  using Owner = std::shared_ptr<const void>;
  return {const_cast<std::byte*>(data), size, [](void* held) { delete static_cast<Owner*>(held); },
          new Owner(std::move(owner))};
}

template <typename Value, typename Message>
absl::StatusOr<std::map<std::string, Value>> GetAll(PayloadReader& reader,
                                                    const MessageMap<Message>& messages) {
  std::map<std::string, Value> values;
  for (const auto& [name, message] : messages) {
    absl::StatusOr<Value> value = reader.Get(message);
    if (!value.ok()) return WithContext(value.status(), Quote(name));
    values.emplace(name, *std::move(value));
  }
  return values;
}

}  // namespace

v1::DataType Encode(DType dtype) { return static_cast<v1::DataType>(dtype); }

absl::StatusOr<DType> Decode(v1::DataType dtype) {
  if (dtype != v1::DATA_TYPE_UNSPECIFIED && v1::DataType_IsValid(dtype)) {
    return static_cast<DType>(dtype);
  }
  return InvalidArgument("dtype is %d; it must be a DataType from 1 to %d", dtype,
                         v1::DataType_MAX);
}

void EncodeOutline(const Tensor& tensor, v1::Tensor& message) {
  message.set_dtype(Encode(tensor.dtype()));
  message.mutable_shape()->Assign(tensor.shape().begin(), tensor.shape().end());
}

absl::StatusOr<Tensor> DecodeOutline(const v1::Tensor& message) {
  GP_ASSIGN_OR_RETURN(const DType dtype, Decode(message.dtype()));
  Shape shape(message.shape().begin(), message.shape().end());
  GP_RETURN_IF_ERROR(ByteSize(dtype, shape).status());
  return Tensor::Outline(dtype, std::move(shape));
}

void PayloadWriter::Put(const Tensor& tensor, v1::Tensor& message) {
  EncodeOutline(tensor, message);
  const uint64_t bytes = tensor.byte_size();
  if (bytes == 0) return;
  if (tensor.is_outline()) {
    status_ = InvalidArgument("a %s is only an outline, with no elements", Describe(tensor));
  } else if (mode_ == Mode::kPayload) {
    const uint64_t alignment = bytes < kSmallBytes ? sizeof(double) : kBufferAlignment;
    const uint64_t offset = (size_ + alignment - 1) / alignment * alignment;
    message.set_payload_offset(offset);
    segments_.push_back({offset, tensor.data(), bytes});
    size_ = offset + bytes;
    if (loan_) return;
    if (!tensors_) tensors_ = std::make_shared<std::vector<Tensor>>();
    tensors_->push_back(tensor);
  } else if (inline_size_ += bytes; inline_size_ <= kMaxUnaryResponseBytes) {
    message.set_data(tensor.data(), bytes);
  } else {
    status_ = Failure(absl::StatusCode::kResourceExhausted,
                      "the response is larger than the %s that a unary call may have; send the "
                      "same call through Exchange",
                      FormatBytes(kMaxUnaryResponseBytes));
  }
}

void PayloadWriter::Put(const IndexedSlices& slices, v1::IndexedSlices& message) {
  Put(slices.indices, *message.mutable_indices());
  Put(slices.values, *message.mutable_values());
  if (const auto& shape = slices.dense_shape) {
    message.mutable_dense_shape()->mutable_dims()->Assign(shape->begin(), shape->end());
  }
}

void PayloadWriter::Put(const Tensor& tensor, v1::Gradient& message) {
  Put(tensor, *message.mutable_dense());
}

void PayloadWriter::Put(const IndexedSlices& slices, v1::Gradient& message) {
  Put(slices, *message.mutable_sparse());
}

void PayloadWriter::Put(const Gradient& gradient, v1::Gradient& message) {
  std::visit([&](const auto& value) { Put(value, message); }, gradient);
}

std::optional<std::vector<grpc::Slice>> PayloadWriter::Slices(uint64_t begin, uint64_t end) const {
  std::vector<grpc::Slice> slices;
  if (begin == end) return slices;
  const Grip grip = loan_ ? loan_() : Grip{tensors_, /*lasting=*/true};
  if (!grip.hold) return std::nullopt;

  std::shared_ptr<std::byte> copy;
  if (!grip.lasting || end - begin <= kSmallChunk) copy = AllocateBuffer(end - begin);
  uint64_t at = begin;
  const auto append = [&](const std::byte* data, uint64_t size) {
    if (copy) {
      std::memcpy(copy.get() + (at - begin), data, size);
    } else if (size >= kSmallBytes) {
      slices.push_back(Lend(data, size, grip.hold));
    } else if (size > 0) {
      slices.emplace_back(data, size);
    }
    at += size;
  };
  auto segment = std::ranges::partition_point(
      segments_, [&](const Segment& s) { return s.offset + s.size <= begin; });
  for (; at < end; ++segment) {
    if (at < segment->offset) append(kPadding, std::min(segment->offset, end) - at);
    if (at == end) break;
    const uint64_t skipped = at - segment->offset;
    append(segment->data + skipped, std::min(segment->size - skipped, end - at));
  }
  if (copy) slices.push_back(Lend(copy.get(), end - begin, copy));
  return slices;
}

absl::StatusOr<Tensor> PayloadReader::Get(const v1::Tensor& message) {
  GP_ASSIGN_OR_RETURN(Tensor tensor, DecodeOutline(message));
  if (message.has_payload_offset() && tensor.size() > 0) {
    GP_ASSIGN_OR_RETURN(tensor, View(tensor, message.payload_offset()));
  } else if (message.data().size() == tensor.byte_size()) {
    tensor = Tensor::Uninitialized(tensor.dtype(), tensor.shape());
    std::ranges::copy(std::as_bytes(std::span(message.data())), tensor.mutable_data());
  } else {
    return InvalidArgument("a %s has %d bytes, but %d came", Describe(tensor), tensor.byte_size(),
                           message.data().size());
  }
  if (tensor.dtype() == DType::kBool && !tensor.is_outline() &&
      std::any_of(tensor.data(), tensor.data() + tensor.size(),
                  [](std::byte value) { return value > std::byte{1}; })) {
    return InvalidArgument("a %s has a byte that is neither 0 nor 1", Describe(tensor));
  }
  return tensor;
}

absl::StatusOr<Tensor> PayloadReader::View(const Tensor& outline, uint64_t offset) {
  const uint64_t bytes = outline.byte_size();
  if (offset > size_ || bytes > size_ - offset) {
    return InvalidArgument("a %s at offset %d has %d bytes, but the payload has only %d in all",
                           Describe(outline), offset, bytes, size_);
  }
  if (offset % SizeOf(outline.dtype()) != 0) {
    return InvalidArgument("a %s is at offset %d, which is not a multiple of %d", Describe(outline),
                           offset, SizeOf(outline.dtype()));
  }
  const auto next = taken_.lower_bound(offset);
  if ((next != taken_.end() && next->first < offset + bytes) ||
      (next != taken_.begin() && std::prev(next)->second > offset)) {
    return InvalidArgument("a %s at offset %d overlaps another tensor", Describe(outline), offset);
  }
  taken_.emplace_hint(next, offset, offset + bytes);
  if (!data_) return outline;
  return Tensor::Adopt(outline.dtype(), outline.shape(), data_.get() + offset, data_);
}

absl::StatusOr<IndexedSlices> PayloadReader::Get(const v1::IndexedSlices& message) {
  IndexedSlices slices;
  GP_ASSIGN_OR_RETURN(slices.indices, Get(message.indices()));
  GP_ASSIGN_OR_RETURN(slices.values, Get(message.values()));
  if (message.has_dense_shape()) {
    const auto& dims = message.dense_shape().dims();
    slices.dense_shape.emplace(dims.begin(), dims.end());
  }
  return slices;
}

absl::StatusOr<Gradient> PayloadReader::Get(const v1::Gradient& message) {
  if (message.has_dense()) return Get(message.dense());
  if (message.has_sparse()) return Get(message.sparse());
  return InvalidArgument("a gradient is empty; it must have `dense` or `sparse`");
}

absl::StatusOr<NamedTensors> PayloadReader::Get(const MessageMap<v1::Tensor>& messages) {
  return GetAll<Tensor>(*this, messages);
}

absl::StatusOr<NamedGradients> PayloadReader::Get(const MessageMap<v1::Gradient>& messages) {
  return GetAll<Gradient>(*this, messages);
}

}  // namespace gradpool::wire
