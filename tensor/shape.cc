#include "gradpool/shape.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace gradpool {
namespace {

// Far above any memory, and low enough that sums of sizes cannot overflow.
constexpr uint64_t kMaxBytes = uint64_t{1} << 56;

std::string Format(const Shape& shape, bool mark_unknown) {
  constexpr size_t kDimsShown = 8;
  std::string text = "[";
  for (size_t i = 0; i < std::min(shape.size(), kDimsShown); ++i) {
    const bool unknown = mark_unknown && shape[i] == kUnknownDim;
    absl::StrAppend(&text, i > 0 ? ", " : "", unknown ? "?" : absl::StrCat(shape[i]));
  }
  return text + (shape.size() > kDimsShown ? ", ...]" : "]");
}

}  // namespace

absl::StatusOr<size_t> ByteSize(DType dtype, const Shape& shape) {
  if (shape.size() > kMaxRank) {
    return InvalidArgument("the shape has rank %d, and the limit is %d", shape.size(), kMaxRank);
  }
  uint64_t bytes = SizeOf(dtype);
  bool empty = false;
  for (const int64_t dim : shape) {
    if (dim < 0) return InvalidArgument("shape %s has a negative dimension", ToString(shape));
    empty |= dim == 0;
    // Zeros are skipped, so that the size of a row of an empty tensor cannot overflow either.
    if (__builtin_mul_overflow(bytes, std::max<uint64_t>(dim, 1), &bytes) || bytes > kMaxBytes) {
      return InvalidArgument("the size of %s%s overflows", DTypeName(dtype), ToString(shape));
    }
  }
  return empty ? 0 : bytes;
}

std::string ToString(const Shape& shape) { return Format(shape, false); }

bool PartialShape::Admits(const Shape& shape) const {
  return !dims_ || std::ranges::equal(*dims_, shape, [](int64_t declared, int64_t dim) {
    return declared == kUnknownDim || declared == dim;
  });
}

std::string ToString(const PartialShape& shape) {
  return shape.has_rank() ? Format(shape.dims(), true) : "any";
}

}  // namespace gradpool
