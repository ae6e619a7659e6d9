#include <algorithm>
#include <numeric>
#include <utility>

#include "base/memory/copy.h"
#include "base/status.h"
#include "base/text/text.h"
#include "wire/frames/payload.h"

namespace gradpool::wire {
namespace {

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

absl::Status CheckBools(const Tensor& tensor) {
  if (tensor.dtype() != DType::kBool || tensor.is_outline() ||
      std::all_of(tensor.data(), tensor.data() + tensor.size(),
                  [](std::byte value) { return value <= std::byte{1}; })) {
    return absl::OkStatus();
  }
  return InvalidArgument("a %s has a byte that is neither 0 nor 1", Describe(tensor));
}

absl::Status Overlapping(DType dtype, const Shape& shape, uint64_t offset) {
  return InvalidArgument("a %s%s at offset %d overlaps another tensor", DTypeName(dtype),
                         ToString(shape), offset);
}

absl::Status CheckColumns(const v1::TensorList& list) {
  const auto total = [](const auto& sizes) {
    return std::accumulate(sizes.begin(), sizes.end(), uint64_t{0});
  };
  const int count = list.name_sizes_size();
  if (list.dtypes_size() == count && list.ranks_size() == count &&
      list.payload_offsets_size() == count && total(list.name_sizes()) == list.names().size() &&
      std::cmp_equal(total(list.ranks()), list.dims_size())) {
    return absl::OkStatus();
  }
  return InvalidArgument("the columns of a list of %d tensors do not fit together", count);
}

auto ExtentAt(const LentPayload& lent, uint64_t offset) {
  return std::ranges::upper_bound(lent.extents, offset, {}, &LentPayload::Extent::end);
}

// Where in memory the byte at `offset` of the payload is, given the extent that has it.
const std::byte* AddressOf(const LentPayload& lent, auto extent, uint64_t offset) {
  return extent->data + (offset - (extent == lent.extents.begin() ? 0 : std::prev(extent)->end));
}

}  // namespace

absl::StatusOr<DType> Decode(v1::DataType dtype) {
  if (dtype != v1::DATA_TYPE_UNSPECIFIED && v1::DataType_IsValid(dtype)) {
    return static_cast<DType>(dtype);
  }
  return InvalidArgument("dtype is %d; it must be a DataType from 1 to %d", dtype,
                         v1::DataType_MAX);
}

absl::StatusOr<Tensor> DecodeOutline(const v1::Tensor& message) {
  GP_ASSIGN_OR_RETURN(const DType dtype, Decode(message.dtype()));
  Shape shape(message.shape().begin(), message.shape().end());
  GP_RETURN_IF_ERROR(ByteSize(dtype, shape).status());
  return Tensor::Outline(dtype, std::move(shape));
}

void LentPayload::CopyTo(uint64_t begin, uint64_t end, std::byte* out) const {
  for (auto extent = ExtentAt(*this, begin); begin < end; ++extent) {
    const uint64_t bytes = std::min(end, extent->end) - begin;
    CopyBytes(out, AddressOf(*this, extent, begin), bytes, size() >= kTooLargeForCaches);
    out += bytes;
    begin += bytes;
  }
}

const std::byte* LentPayload::Find(uint64_t begin, uint64_t end) const {
  const auto extent = ExtentAt(*this, begin);
  return extent != extents.end() && end <= extent->end ? AddressOf(*this, extent, begin) : nullptr;
}

absl::StatusOr<Tensor> PayloadReader::Get(const v1::Tensor& message) {
  GP_ASSIGN_OR_RETURN(Tensor tensor, DecodeOutline(message));
  const uint64_t bytes = tensor.byte_size();
  if (message.has_payload_offset() && bytes > 0) {
    const uint64_t offset = message.payload_offset();
    GP_RETURN_IF_ERROR(CheckPlace(tensor.dtype(), tensor.shape(), offset, bytes));
    if (!Claim(offset, offset + bytes)) return Overlapping(tensor.dtype(), tensor.shape(), offset);
    tensor = View(tensor.dtype(), tensor.shape(), offset, bytes);
  } else if (message.data().size() == bytes) {
    tensor = Tensor::Uninitialized(tensor.dtype(), tensor.shape());
    std::ranges::copy(std::as_bytes(std::span(message.data())), tensor.mutable_data());
  } else {
    return InvalidArgument("a %s has %d bytes, but %d came", Describe(tensor), bytes,
                           message.data().size());
  }
  GP_RETURN_IF_ERROR(CheckBools(tensor));
  return tensor;
}

template <typename Named>
absl::StatusOr<Named> PayloadReader::Get(const v1::TensorList& list) {
  GP_RETURN_IF_ERROR(CheckColumns(list));
  Named named;
  const int64_t* dims = list.dims().data();
  std::optional<uint64_t> begin;
  uint64_t end = 0;
  const auto add = [&](int i, std::string_view name) -> absl::Status {
    GP_ASSIGN_OR_RETURN(const DType dtype, Decode(list.dtypes(i)));
    Shape shape(dims, dims + list.ranks(i));
    dims += list.ranks(i);
    GP_ASSIGN_OR_RETURN(const uint64_t bytes, ByteSize(dtype, shape));
    const uint64_t offset = list.payload_offsets(i);
    if (bytes > 0) {
      GP_RETURN_IF_ERROR(CheckPlace(dtype, shape, offset, bytes));
      if (offset < end) return Overlapping(dtype, shape, offset);
      begin = begin.value_or(offset);
      end = offset + bytes;
    }
    Tensor tensor = bytes > 0 ? View(dtype, std::move(shape), offset, bytes)
                              : Tensor::Uninitialized(dtype, std::move(shape));
    if (dtype == DType::kBool) GP_RETURN_IF_ERROR(CheckBools(tensor));
    named.emplace_hint(named.end(), name, std::move(tensor));
    return std::ssize(named) > i ? absl::OkStatus() : InvalidArgument("it is named twice");
  };
  std::string_view names = list.names();
  for (int i = 0; i < list.name_sizes_size(); ++i) {
    const std::string_view name = names.substr(0, list.name_sizes(i));
    names.remove_prefix(name.size());
    if (const absl::Status status = add(i, name); !status.ok())
      return WithContext(status, Quote(name));
  }
  if (!begin || Claim(*begin, end)) return named;
  return InvalidArgument("a list of tensors, from offset %d to %d, overlaps another tensor", *begin,
                         end);
}

template absl::StatusOr<NamedTensors> PayloadReader::Get(const v1::TensorList&);
template absl::StatusOr<NamedGradients> PayloadReader::Get(const v1::TensorList&);

absl::Status PayloadReader::CheckPlace(DType dtype, const Shape& shape, uint64_t offset,
                                       uint64_t bytes) const {
  if (offset > size_ || bytes > size_ - offset) {
    return InvalidArgument("a %s%s at offset %d has %d bytes, but the payload has only %d in all",
                           DTypeName(dtype), ToString(shape), offset, bytes, size_);
  }
  if ((offset & (SizeOf(dtype) - 1)) == 0) return absl::OkStatus();
  return InvalidArgument("a %s%s is at offset %d, which is not a multiple of %d", DTypeName(dtype),
                         ToString(shape), offset, SizeOf(dtype));
}

bool PayloadReader::Claim(uint64_t begin, uint64_t end) {
  const auto next = taken_.lower_bound(begin);
  if ((next != taken_.end() && next->first < end) ||
      (next != taken_.begin() && std::prev(next)->second > begin)) {
    return false;
  }
  taken_.emplace_hint(next, begin, end);
  return true;
}

Tensor PayloadReader::View(DType dtype, Shape shape, uint64_t offset, uint64_t bytes) const {
  if (data_) return Tensor::Adopt(dtype, std::move(shape), data_.get() + offset, data_);
  if (!lent_) return Tensor::Outline(dtype, std::move(shape));
  const std::byte* data = IsFloat(dtype) ? lent_->Find(offset, offset + bytes) : nullptr;
  if (data != nullptr && (reinterpret_cast<uintptr_t>(data) & (SizeOf(dtype) - 1)) == 0)
    return Tensor::Borrow(dtype, std::move(shape), data, lent_);
  Tensor copy = Tensor::Uninitialized(dtype, std::move(shape));
  lent_->CopyTo(offset, offset + bytes, copy.mutable_data());
  return copy;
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
  const bool is_empty = message.kind_case() == v1::Gradient::KIND_NOT_SET;
  return InvalidArgument("a gradient is %s; it must have `dense` or `sparse`",
                         is_empty ? "empty" : "packed, which only a model's push may be");
}

absl::StatusOr<NamedTensors> PayloadReader::Get(const MessageMap<v1::Tensor>& messages) {
  return GetAll<Tensor>(*this, messages);
}

absl::StatusOr<NamedGradients> PayloadReader::Get(const MessageMap<v1::Gradient>& messages) {
  return GetAll<Gradient>(*this, messages);
}

}  // namespace gradpool::wire
