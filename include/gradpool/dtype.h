// The types that a tensor's elements can have.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "absl/status/statusor.h"

namespace gradpool {

// The numbers are those of gradpool.v1.DataType.
enum class DType : uint8_t { kFloat16 = 1, kBFloat16, kFloat32, kFloat64, kInt32, kInt64, kBool };

// IEEE half precision, for storage. Conversion rounds to nearest, ties to even.
struct Float16 {
  Float16() = default;
  explicit Float16(double value);
  explicit operator float() const;
  uint16_t bits;
};

// The upper half of a float, for storage. Conversion rounds to nearest, ties to even.
struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(double value);
  explicit operator float() const;
  uint16_t bits;
};

template <typename T>
consteval DType DTypeOf() {
  if constexpr (std::is_same_v<T, Float16>)
    return DType::kFloat16;
  else if constexpr (std::is_same_v<T, BFloat16>)
    return DType::kBFloat16;
  else if constexpr (std::is_same_v<T, float>)
    return DType::kFloat32;
  else if constexpr (std::is_same_v<T, double>)
    return DType::kFloat64;
  else if constexpr (std::is_same_v<T, int32_t>)
    return DType::kInt32;
  else if constexpr (std::is_same_v<T, int64_t>)
    return DType::kInt64;
  else {
    static_assert(std::is_same_v<T, bool>, "not an element type");
    return DType::kBool;
  }
}

// Calls `visitor(T{})`, where T is the C++ type of `dtype`.
template <typename Visitor>
constexpr decltype(auto) VisitDType(DType dtype, Visitor&& visitor) {
  // NOLINTBEGIN(bugprone-branch-clone): the branches differ in type.
  switch (dtype) {
    case DType::kFloat16:
      return visitor(Float16{});
    case DType::kBFloat16:
      return visitor(BFloat16{});
    case DType::kFloat32:
      return visitor(float{});
    case DType::kFloat64:
      return visitor(double{});
    case DType::kInt32:
      return visitor(int32_t{});
    case DType::kInt64:
      return visitor(int64_t{});
    case DType::kBool:
      break;
  }
  // NOLINTEND(bugprone-branch-clone)
  return visitor(bool{});
}

constexpr size_t SizeOf(DType dtype) {
  return VisitDType(dtype, [](auto element) { return sizeof element; });
}

constexpr bool IsFloat(DType dtype) { return dtype <= DType::kFloat64; }

// "float32", as NumPy spells it.
const char* DTypeName(DType dtype);
absl::StatusOr<DType> ParseDType(std::string_view name);

}  // namespace gradpool
