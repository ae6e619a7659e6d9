#include "wire/frames/gradients.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"

namespace gradpool::wire {
namespace {

Shape ShapeOfPacked(const v1::Gradient& message) {
  const auto& dims = message.has_top_k()         ? message.top_k().shape()
                     : message.has_int4_blocks() ? message.int4_blocks().shape()
                                                 : message.int8_blocks().shape();
  return {dims.begin(), dims.end()};
}

// Each packed form is two tensors.
template <typename Packed>
absl::StatusOr<Gradient> Unpacked(Shape shape, const v1::Tensor& first, const v1::Tensor& second,
                                  PayloadReader& payload) {
  GP_RETURN_IF_ERROR(ByteSize(DType::kFloat32, shape).status());
  GP_ASSIGN_OR_RETURN(const Tensor one, payload.Get(first));
  GP_ASSIGN_OR_RETURN(const Tensor other, payload.Get(second));
  const Packed packed = {one, other};
  GP_RETURN_IF_ERROR(CheckPacked(packed, NumElements(shape)));
  // No memory has been reserved for a preview, even if these two have come with the header.
  if (payload.is_preview()) return Tensor::Outline(DType::kFloat32, std::move(shape));
  Tensor dense = Tensor::Uninitialized(DType::kFloat32, std::move(shape));
  Unpack(packed, dense.mutable_values<float>());
  return dense;
}

}  // namespace

bool IsPacked(const v1::Gradient& message) {
  return message.has_top_k() || message.has_int8_blocks() || message.has_int4_blocks();
}

void Encode(const Int8Blocks& packed, const Shape& shape, PayloadWriter& payload,
            v1::Gradient& message) {
  v1::Int8Blocks& blocks = *message.mutable_int8_blocks();
  blocks.mutable_shape()->Assign(shape.begin(), shape.end());
  payload.Put(packed.codes, *blocks.mutable_codes());
  payload.Put(packed.scales, *blocks.mutable_scales());
}

void Encode(const Int4Blocks& packed, const Shape& shape, PayloadWriter& payload,
            v1::Gradient& message) {
  v1::Int4Blocks& blocks = *message.mutable_int4_blocks();
  blocks.mutable_shape()->Assign(shape.begin(), shape.end());
  payload.Put(packed.codes, *blocks.mutable_codes());
  payload.Put(packed.scales, *blocks.mutable_scales());
}

void Encode(const TopK& packed, const Shape& shape, PayloadWriter& payload, v1::Gradient& message) {
  v1::TopK& top = *message.mutable_top_k();
  top.mutable_shape()->Assign(shape.begin(), shape.end());
  payload.Put(packed.positions, *top.mutable_positions());
  payload.Put(packed.values, *top.mutable_values());
}

uint64_t UnpackedBytes(const v1::AnyRequest& request) {
  uint64_t bytes = 0;
  const v1::PushRequest& push = request.has_step()      ? request.step().push()
                                : request.has_deposit() ? request.deposit().push()
                                                        : request.push();
  for (const auto& [name, message] : push.gradients()) {
    if (!IsPacked(message)) continue;
    bytes += ByteSize(DType::kFloat32, ShapeOfPacked(message)).value_or(0);
    bytes = std::min(bytes, uint64_t{1} << 62);
  }
  return bytes;
}

absl::StatusOr<Gradient> DecodeGradient(const v1::Gradient& message, PayloadReader& payload) {
  if (!IsPacked(message)) return payload.Get(message);
  if (message.has_top_k()) {
    return Unpacked<TopK>(ShapeOfPacked(message), message.top_k().positions(),
                          message.top_k().values(), payload);
  }
  if (message.has_int4_blocks()) {
    return Unpacked<Int4Blocks>(ShapeOfPacked(message), message.int4_blocks().codes(),
                                message.int4_blocks().scales(), payload);
  }
  return Unpacked<Int8Blocks>(ShapeOfPacked(message), message.int8_blocks().codes(),
                              message.int8_blocks().scales(), payload);
}

absl::StatusOr<NamedGradients> DecodeGradients(const v1::PushRequest& push,
                                               PayloadReader& payload) {
  GP_ASSIGN_OR_RETURN(NamedGradients gradients, payload.Get<NamedGradients>(push.gradient_list()));
  for (const auto& [name, message] : push.gradients()) {
    absl::StatusOr<Gradient> gradient = DecodeGradient(message, payload);
    if (!gradient.ok()) return WithContext(gradient.status(), Quote(name));
    if (!gradients.emplace(name, *std::move(gradient)).second)
      return InvalidArgument("%s: it is named twice", Quote(name));
  }
  return gradients;
}

}  // namespace gradpool::wire
