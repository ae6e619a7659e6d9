#include "gradpool/dtype.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "base/status.h"
#include "base/text/text.h"

namespace gradpool {
namespace {

constexpr std::array kNames = {"float16", "bfloat16", "float32", "float64",
                               "int32",   "int64",    "bool"};

// Rounds once, straight from double: going through float would round twice.
template <int kFractionBits>
uint16_t RoundTo16Bits(double value) {
  constexpr int kBias = (1 << (14 - kFractionBits)) - 1;
  constexpr uint64_t kInfinity = (2 * kBias + 1) << kFractionBits;
  const auto bits = std::bit_cast<uint64_t>(value);
  const uint64_t sign = (bits >> 48) & 0x8000;
  if (std::isnan(value)) return sign | kInfinity | (1 << (kFractionBits - 1));

  const int exponent = static_cast<int>((bits >> 52) & 0x7FF) - 1023 + kBias;
  const uint64_t significand = (bits & ((uint64_t{1} << 52) - 1)) | (uint64_t{1} << 52);
  const int dropped = 52 - kFractionBits + std::max(0, 1 - exponent);
  if (dropped > 53) return sign;
  const uint64_t odd = (significand >> dropped) & 1;
  const uint64_t rounded = (significand + (uint64_t{1} << (dropped - 1)) - 1 + odd) >> dropped;
  // The significand's leading one, or a carry out of it, raises the exponent field.
  const auto field = static_cast<uint64_t>(std::max(exponent - 1, 0));
  return sign | std::min((field << kFractionBits) + rounded, kInfinity);
}

}  // namespace

Float16::Float16(double value) : bits(RoundTo16Bits<10>(value)) {}

Float16::operator float() const {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t rest = bits & 0x7FFFU;
  if (rest >= 0x7C00) return std::bit_cast<float>(sign | 0x7F800000U | (rest << 13));
  const float magnitude = rest < 0x400 ? static_cast<float>(rest) * 0x1p-24F
                                       : std::bit_cast<float>((rest << 13) + (112U << 23));
  return sign != 0 ? -magnitude : magnitude;
}

BFloat16::BFloat16(double value) : bits(RoundTo16Bits<7>(value)) {}

BFloat16::operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

const char* DTypeName(DType dtype) { return kNames.at(static_cast<size_t>(dtype) - 1); }

absl::StatusOr<DType> ParseDType(std::string_view name) {
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (name == kNames[i]) return static_cast<DType>(i + 1);
  }
  return InvalidArgument(
      "unknown dtype %s; the dtypes are float16, bfloat16, float32, float64, int32, int64 and bool",
      Quote(name));
}

}  // namespace gradpool
