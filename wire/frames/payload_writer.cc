#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/memory/buffer.h"
#include "base/memory/copy.h"
#include "base/status.h"
#include "base/text/text.h"
#include "tensor/kernels.h"
#include "wire/frames/codecs.h"
#include "wire/frames/limits.h"
#include "wire/frames/payload.h"

namespace gradpool::wire {
namespace {

static_assert(std::endian::native == std::endian::little, "elements travel as they lie in memory");

constexpr uint64_t kWorthAligning = 1024;
// Below this, copying is cheaper than a slice of its own.
constexpr uint64_t kWorthLending = 16 << 10;

grpc::Slice Lend(const std::byte* data, size_t size, std::shared_ptr<const void> owner) {
  using Owner = std::shared_ptr<const void>;
  return {const_cast<std::byte*>(data), size, [](void* held) { delete static_cast<Owner*>(held); },
          new Owner(std::move(owner))};
}

Rounding RoundingFor(const Tensor& tensor, Rounding wanted) {
  if (!wanted || tensor.dtype() != DType::kFloat32 || tensor.is_outline()) return std::nullopt;
  if (wanted == DType::kFloat16 && !FitFloat16(tensor.values<float>())) return std::nullopt;
  return wanted;
}

}  // namespace

v1::DataType Encode(DType dtype) { return static_cast<v1::DataType>(dtype); }

void EncodeOutline(const Tensor& tensor, v1::Tensor& message) {
  message.set_dtype(Encode(tensor.dtype()));
  message.mutable_shape()->Assign(tensor.shape().begin(), tensor.shape().end());
}

uint64_t NextOffset(uint64_t end, uint64_t bytes) {
  const uint64_t alignment = bytes < kWorthAligning ? sizeof(double) : kBufferAlignment;
  return (end + alignment - 1) & ~(alignment - 1);
}

uint64_t MostBytesOfLookup(const NamedTensors& ids, uint64_t rows_bytes) {
  // A table's rows and its `found` may each need padding.
  for (const auto& [table, wanted] : ids) rows_bytes += wanted.size() + 2 * kBufferAlignment;
  return rows_bytes;
}

bool PayloadWriter::HasElements(const Tensor& tensor) {
  if (!tensor.is_outline()) return tensor.size() > 0;
  status_ = InvalidArgument("a %s is only an outline, with no elements", Describe(tensor));
  return false;
}

uint64_t PayloadWriter::Append(const Tensor& tensor, Rounding rounding) {
  const uint64_t bytes = tensor.size() * SizeOf(rounding.value_or(tensor.dtype()));
  const uint64_t offset = NextOffset(size_, bytes);
  pieces_.push_back({offset, tensor.data(), bytes, rounding});
  size_ = offset + bytes;
  if (loan_) return offset;
  if (!tensors_) tensors_ = std::make_shared<std::vector<Tensor>>();
  tensors_->push_back(tensor);
  return offset;
}

void PayloadWriter::Put(const Tensor& tensor, v1::Tensor& message, Rounding rounding) {
  rounding = RoundingFor(tensor, rounding);
  const DType dtype = rounding.value_or(tensor.dtype());
  EncodeOutline(tensor, message);
  message.set_dtype(Encode(dtype));
  if (!HasElements(tensor)) return;
  if (mode_ == Mode::kPayload) return message.set_payload_offset(Append(tensor, rounding));
  inline_size_ += tensor.size() * SizeOf(dtype);
  if (inline_size_ <= kMaxUnaryResponseBytes) {
    const Tensor sent = tensor.Cast(dtype);
    return message.set_data(sent.data(), sent.byte_size());
  }
  status_ = Failure(absl::StatusCode::kResourceExhausted,
                    "the response is larger than the %s that a unary call may have; send the same "
                    "call through Exchange",
                    FormatBytes(kMaxUnaryResponseBytes));
}

void PayloadWriter::Put(const std::string& name, const Tensor& tensor, v1::TensorList& list,
                        Rounding rounding) {
  rounding = RoundingFor(tensor, rounding);
  list.mutable_names()->append(name);
  list.add_name_sizes(name.size());
  list.add_dtypes(Encode(rounding.value_or(tensor.dtype())));
  list.add_ranks(tensor.rank());
  for (const int64_t dim : tensor.shape()) list.add_dims(dim);
  list.add_payload_offsets(HasElements(tensor) ? Append(tensor, rounding) : 0);
}

void PayloadWriter::Put(const IndexedSlices& slices, v1::IndexedSlices& message,
                        Rounding rounding) {
  Put(slices.indices, *message.mutable_indices());
  Put(slices.values, *message.mutable_values(), rounding);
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

auto PayloadWriter::FirstPieceAfter(uint64_t offset) const -> std::vector<Piece>::const_iterator {
  return std::ranges::partition_point(
      pieces_, [&](const Piece& piece) { return piece.offset + piece.size <= offset; });
}

void PayloadWriter::Fill(uint64_t begin, uint64_t end, std::byte* out, bool past_caches) const {
  uint64_t at = begin;
  for (auto piece = FirstPieceAfter(begin); at < end; ++piece) {
    for (; at < std::min(piece->offset, end); ++at) out[at - begin] = std::byte{0};
    if (at == end) break;
    const uint64_t skipped = at - piece->offset;
    const uint64_t size = std::min(piece->size - skipped, end - at);
    if (const Rounding rounding = piece->rounding) {
      const auto* floats = reinterpret_cast<const float*>(piece->data);
      kernels::Store({floats + skipped / 2, size / 2}, *rounding, out + (at - begin));
    } else if (out + (at - begin) != piece->data + skipped) {
      CopyBytes(out + (at - begin), piece->data + skipped, size, past_caches);
    }
    at += size;
  }
}

std::optional<std::vector<grpc::Slice>> PayloadWriter::Slices(uint64_t begin, uint64_t end) const {
  std::vector<grpc::Slice> slices;
  if (begin == end) return slices;
  const Grip grip = TakeGrip();
  if (!grip.hold) return std::nullopt;

  uint64_t at = begin;
  const auto copy_up_to = [&](uint64_t stop) {
    if (stop - at < kBufferAlignment) {
      alignas(double) std::byte few[kBufferAlignment];
      Fill(at, stop, few);
      if (stop > at) slices.emplace_back(few, stop - at);
      return;
    }
    const std::shared_ptr<std::byte> copy = AllocateBuffer(stop - at);
    Fill(at, stop, copy.get());
    slices.push_back(Lend(copy.get(), stop - at, copy));
  };
  for (auto piece = FirstPieceAfter(begin); piece != pieces_.end() && piece->offset < end;
       ++piece) {
    const uint64_t from = std::max(piece->offset, begin);
    const uint64_t to = std::min(piece->offset + piece->size, end);
    if (!grip.lasting || piece->rounding || to - from < kWorthLending) continue;
    copy_up_to(from);
    slices.push_back(Lend(piece->data + (from - piece->offset), to - from, grip.hold));
    at = to;
  }
  copy_up_to(end);
  return slices;
}

bool PayloadWriter::CopyTo(uint64_t begin, uint64_t end, std::byte* out, Executor& executor,
                           bool past_caches) const {
  for (uint64_t at = begin; at < end;) {
    const Grip grip = TakeGrip();
    if (!grip.hold) return false;
    const uint64_t size = grip.lasting ? end - at : std::min(end - at, kChunkBytes);
    executor.ParallelFor(size, kChunkBytes, [&](size_t from, size_t to) {
      Fill(at + from, at + to, out + (at - begin) + from, past_caches);
    });
    at += size;
  }
  return true;
}

}  // namespace gradpool::wire
