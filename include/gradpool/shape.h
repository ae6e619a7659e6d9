// Shapes, known and partly known.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "gradpool/dtype.h"

namespace gradpool {

// Empty for a scalar.
using Shape = absl::InlinedVector<int64_t, 4>;

inline constexpr size_t kMaxRank = 32;
inline constexpr int64_t kUnknownDim = -1;

// Requires a shape that ByteSize accepts.
inline int64_t NumElements(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t dim : shape) count *= dim;
  return count;
}

// The size of such a tensor. InvalidArgument for a negative dimension, a rank above kMaxRank or a
// size that overflows.
absl::StatusOr<size_t> ByteSize(DType dtype, const Shape& shape);

// "[2, 3]".
std::string ToString(const Shape& shape);

// A shape whose dimensions (kUnknownDim), or whose rank, may be unknown.
class PartialShape {
 public:
  // Of unknown rank, which any shape fits. A scalar's is PartialShape(Shape{}).
  PartialShape() = default;
  PartialShape(Shape dims) : dims_(std::move(dims)) {}
  PartialShape(std::initializer_list<int64_t> dims) : dims_(Shape(dims)) {}

  bool has_rank() const { return dims_.has_value(); }
  // Requires has_rank().
  const Shape& dims() const { return *dims_; }

  // Whether `shape` has this rank and every known dimension.
  bool Admits(const Shape& shape) const;

  bool operator==(const PartialShape&) const = default;

 private:
  std::optional<Shape> dims_;
};

// "[?, 3]", or "any" for an unknown rank.
std::string ToString(const PartialShape& shape);

}  // namespace gradpool
