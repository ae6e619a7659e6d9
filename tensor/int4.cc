#include "tensor/int4.h"

#include <algorithm>
#include <array>
#include <bit>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/int4.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradpool::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// A byte has the code of one of a block's first 16 elements, and above it that of the 16th next.
constexpr size_t kHalf = Int4Blocks::kElements / 2;
constexpr int32_t kLargestCode = 7;
constexpr int32_t kCodeOfZero = 8;

// The least bfloat16 with which no code exceeds the largest. Between the two bounds, both its
// reciprocal and every multiple of it by a code are finite.
HWY_INLINE uint16_t ScaleFor(float largest) {
  if (largest < 1e-30F) return 0;
  const float scale = std::min(largest / kLargestCode, 0x1.24p125F);
  return static_cast<uint16_t>((std::bit_cast<uint32_t>(scale) + 0xFFFF) >> 16);
}

HWY_INLINE float Widened(uint16_t scale) { return std::bit_cast<float>(uint32_t{scale} << 16); }

void PackBlocks(float* values, size_t blocks, uint8_t* codes, uint16_t* scales) {
  const hn::CappedTag<float, kHalf> d;
  const hn::RebindToSigned<decltype(d)> di;
  const hn::Rebind<uint8_t, decltype(d)> d8;
  for (size_t block = 0; block < blocks; ++block, values += 2 * kHalf, codes += kHalf) {
    auto largest = hn::Zero(d);
    for (size_t i = 0; i < 2 * kHalf; i += hn::Lanes(d))
      largest = hn::Max(largest, hn::Abs(hn::LoadU(d, values + i)));
    scales[block] = ScaleFor(hn::GetLane(hn::MaxOfLanes(d, largest)));
    const float scale = Widened(scales[block]);
    const auto reciprocal = hn::Set(d, scale == 0 ? 0 : 1 / scale);
    const auto take_codes = [&](float* from) {
      const auto value = hn::LoadU(d, from);
      const auto code = hn::NearestInt(hn::Mul(value, reciprocal));
      hn::StoreU(hn::NegMulAdd(hn::ConvertTo(d, code), hn::Set(d, scale), value), d, from);
      return hn::Add(code, hn::Set(di, kCodeOfZero));
    };
    for (size_t i = 0; i < kHalf; i += hn::Lanes(d)) {
      const auto both =
          hn::Or(take_codes(values + i), hn::ShiftLeft<4>(take_codes(values + kHalf + i)));
      hn::StoreU(hn::DemoteTo(d8, both), d8, codes + i);
    }
  }
}

void UnpackBlocks(const uint8_t* codes, const uint16_t* scales, size_t blocks, float* out) {
  const hn::CappedTag<float, kHalf> d;
  const hn::RebindToSigned<decltype(d)> di;
  const hn::Rebind<uint8_t, decltype(d)> d8;
  for (size_t block = 0; block < blocks; ++block, out += 2 * kHalf, codes += kHalf) {
    const auto scale = hn::Set(d, Widened(scales[block]));
    const auto zero = hn::Set(di, kCodeOfZero);
    for (size_t i = 0; i < kHalf; i += hn::Lanes(d)) {
      const auto both = hn::PromoteTo(di, hn::LoadU(d8, codes + i));
      const auto low = hn::Sub(hn::And(both, hn::Set(di, 15)), zero);
      const auto high = hn::Sub(hn::ShiftRight<4>(both), zero);
      hn::StoreU(hn::Mul(hn::ConvertTo(d, low), scale), d, out + i);
      hn::StoreU(hn::Mul(hn::ConvertTo(d, high), scale), d, out + kHalf + i);
    }
  }
}

}  // namespace gradpool::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradpool {

HWY_EXPORT(PackBlocks);
HWY_EXPORT(UnpackBlocks);

// In both, a last block that is short goes through a whole one that is padded with zeros.

Int4Blocks PackInt4(std::span<float> values) {
  const int64_t blocks = Int4Blocks::NumBlocks(std::ssize(values));
  Int4Blocks packed = {Tensor::Uninitialized(DType::kInt32, {4 * blocks}),
                       Tensor::Uninitialized(DType::kBFloat16, {blocks})};
  auto* codes = reinterpret_cast<uint8_t*>(packed.codes.mutable_data());
  auto* scales = reinterpret_cast<uint16_t*>(packed.scales.mutable_data());
  const size_t whole = values.size() / Int4Blocks::kElements;
  HWY_DYNAMIC_DISPATCH(PackBlocks)(values.data(), whole, codes, scales);
  if (const auto rest = values.subspan(whole * Int4Blocks::kElements); !rest.empty()) {
    std::array<float, Int4Blocks::kElements> last = {};
    std::ranges::copy(rest, last.begin());
    HWY_DYNAMIC_DISPATCH(PackBlocks)(last.data(), 1, codes + 16 * whole, scales + whole);
    std::copy_n(last.begin(), rest.size(), rest.begin());
  }
  return packed;
}

void Unpack(const Int4Blocks& packed, std::span<float> out) {
  const auto* codes = reinterpret_cast<const uint8_t*>(packed.codes.data());
  const auto* scales = reinterpret_cast<const uint16_t*>(packed.scales.data());
  const size_t whole = out.size() / Int4Blocks::kElements;
  HWY_DYNAMIC_DISPATCH(UnpackBlocks)(codes, scales, whole, out.data());
  if (const auto rest = out.subspan(whole * Int4Blocks::kElements); !rest.empty()) {
    std::array<float, Int4Blocks::kElements> last = {};
    HWY_DYNAMIC_DISPATCH(UnpackBlocks)(codes + 16 * whole, scales + whole, 1, last.data());
    std::copy_n(last.begin(), rest.size(), rest.begin());
  }
}

}  // namespace gradpool
#endif
