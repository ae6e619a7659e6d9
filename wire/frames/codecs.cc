// These loops compare magnitudes as integers, which compilers vectorise and which orders them
// alike.
#include "wire/frames/codecs.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <vector>

#include "base/status.h"

namespace gradpool::wire {
namespace {

constexpr int64_t kBlock = 256;
constexpr float kLargestCode = 127;
constexpr float kLargestScale = 0x1.020406p121F;  // Times that, it is still finite.
// Below this, the reciprocal of a block's scale might not be finite.
constexpr float kLeastWorthCoding = 1e-30F;
// A float between 2^23 and 2^24 has no fraction, so adding this rounds to the nearest integer.
constexpr float kRounder = 0x1.8p23F;

int32_t Magnitude(float value) { return std::bit_cast<int32_t>(value) & INT32_MAX; }

float LargestMagnitude(std::span<const float> values) {
  int32_t largest = 0;
  for (const float value : values) largest = std::max(largest, Magnitude(value));
  return std::bit_cast<float>(largest);
}

int64_t DivideUp(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }

absl::Status CheckVector(const Tensor& tensor, DType dtype, int64_t size, const char* what) {
  if (tensor.dtype() == dtype && tensor.shape() == Shape{size}) return absl::OkStatus();
  return InvalidArgument("its %s are %s, and must be %s[%d]", what, Describe(tensor),
                         DTypeName(dtype), size);
}

// The least magnitude among the `count` greatest, and how many of those have just that one.
std::pair<int32_t, int64_t> Threshold(std::span<const float> values, int64_t count) {
  constexpr int kShift = 19;
  std::vector<uint32_t> bins((INT32_MAX >> kShift) + 1);
  for (const float value : values) ++bins[Magnitude(value) >> kShift];
  int32_t bin = INT32_MAX >> kShift;
  for (; bins[bin] < count; --bin) count -= bins[bin];

  std::vector<int32_t> near;
  near.reserve(bins[bin]);
  for (const float value : values) {
    if (Magnitude(value) >> kShift == bin) near.push_back(Magnitude(value));
  }
  const auto last = near.begin() + (count - 1);
  std::nth_element(near.begin(), last, near.end(), std::greater());
  return {*last, std::count(near.begin(), last + 1, *last)};
}

}  // namespace

absl::Status Validate(const Compression& compression) {
  if (compression.round_to && SizeOf(*compression.round_to) != 2) {
    return InvalidArgument("round_to is %s; it must be bfloat16 or float16",
                           DTypeName(*compression.round_to));
  }
  if (compression.top_k_share > 0 && compression.top_k_share <= 1) return absl::OkStatus();
  return InvalidArgument("top_k_share is %g; it must be above 0 and at most 1",
                         compression.top_k_share);
}

bool FitFloat16(std::span<const float> values) { return LargestMagnitude(values) <= 65504; }

Int8Blocks PackInt8(std::span<float> values) {
  const int64_t size = std::ssize(values);
  Int8Blocks packed = {Tensor::Uninitialized(DType::kInt32, {DivideUp(size, sizeof(int32_t))}),
                       Tensor::Uninitialized(DType::kFloat32, {DivideUp(size, kBlock)})};
  if (size > 0) packed.codes.mutable_values<int32_t>().back() = 0;
  for (int64_t begin = 0; begin < size; begin += kBlock) {
    const std::span<float> block = values.subspan(begin, std::min(kBlock, size - begin));
    const float largest = LargestMagnitude(block);
    const float scale =
        largest < kLeastWorthCoding ? 0 : std::min(largest / kLargestCode, kLargestScale);
    const float reciprocal = scale == 0 ? 0 : 1 / scale;
    packed.scales.mutable_values<float>()[begin / kBlock] = scale;
    auto* __restrict codes = reinterpret_cast<int8_t*>(packed.codes.mutable_data()) + begin;
    for (size_t i = 0; i < block.size(); ++i) {
      const float code = (block[i] * reciprocal + kRounder) - kRounder;
      codes[i] = static_cast<int8_t>(code);
      block[i] -= code * scale;
    }
  }
  return packed;
}

TopK PackTopK(std::span<float> values, int64_t count) {
  TopK packed = {Tensor::Uninitialized(DType::kInt32, {count}),
                 Tensor::Uninitialized(DType::kFloat32, {count})};
  int32_t* position = packed.positions.mutable_values<int32_t>().data();
  float* kept = packed.values.mutable_values<float>().data();
  auto [least, ties] = Threshold(values, count);
  for (size_t i = 0; i < values.size(); ++i) {
    const int32_t magnitude = Magnitude(values[i]);
    if (magnitude < least || (magnitude == least && ties-- <= 0)) continue;
    *position++ = static_cast<int32_t>(i);
    *kept++ = std::exchange(values[i], 0);
  }
  return packed;
}

absl::Status CheckPacked(const Int8Blocks& packed, int64_t size) {
  GP_RETURN_IF_ERROR(
      CheckVector(packed.codes, DType::kInt32, DivideUp(size, sizeof(int32_t)), "codes"));
  return CheckVector(packed.scales, DType::kFloat32, DivideUp(size, kBlock), "scales");
}

absl::Status CheckPacked(const Int4Blocks& packed, int64_t size) {
  const int64_t blocks = Int4Blocks::NumBlocks(size);
  GP_RETURN_IF_ERROR(CheckVector(packed.codes, DType::kInt32, 4 * blocks, "codes"));
  return CheckVector(packed.scales, DType::kBFloat16, blocks, "scales");
}

absl::Status CheckPacked(const TopK& packed, int64_t size) {
  const int64_t count = packed.positions.size();
  GP_RETURN_IF_ERROR(CheckVector(packed.positions, DType::kInt32, count, "positions"));
  GP_RETURN_IF_ERROR(CheckVector(packed.values, DType::kFloat32, count, "values"));
  if (packed.positions.is_outline()) return absl::OkStatus();
  int64_t last = -1;
  for (const int32_t position : packed.positions.values<int32_t>()) {
    if (position <= last || position >= size) {
      return InvalidArgument("position %d is out of place; they must rise from 0, and be below %d",
                             position, size);
    }
    last = position;
  }
  return absl::OkStatus();
}

void Unpack(const Int8Blocks& packed, std::span<float> out) {
  const auto* __restrict codes = reinterpret_cast<const int8_t*>(packed.codes.data());
  const int64_t size = std::ssize(out);
  for (int64_t begin = 0; begin < size; begin += kBlock) {
    const float scale = packed.scales.values<float>()[begin / kBlock];
    for (int64_t i = begin; i < std::min(begin + kBlock, size); ++i)
      out[i] = static_cast<float>(codes[i]) * scale;
  }
}

void Unpack(const TopK& packed, std::span<float> out) {
  std::ranges::fill(out, 0);
  const float* value = packed.values.values<float>().data();
  for (const int32_t position : packed.positions.values<int32_t>()) out[position] = *value++;
}

}  // namespace gradpool::wire
