#include "autodiff/types.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "autodiff/fail.h"

namespace gradpool::autodiff {
namespace {

template <typename Items, typename Format>
std::string JoinFirstFew(const Items& items, Format format) {
  constexpr size_t kShown = 6;
  std::string text;
  for (size_t i = 0; i < std::min(items.size(), kShown); ++i) {
    absl::StrAppend(&text, i > 0 ? ", " : "", format(items[i]));
  }
  if (items.size() > kShown) absl::StrAppend(&text, " and ", items.size() - kShown, " more");
  return text;
}

}  // namespace

std::string ToString(const Type& type) {
  constexpr const char* kPrefixes[] = {"", "slices of ", "history of "};
  return absl::StrCat(kPrefixes[static_cast<int>(type.layout)], DTypeName(type.dtype),
                      type.shape.has_rank() ? ToString(type.shape) : "[...]");
}

const PartialShape& ScalarShape() {
  static const PartialShape shape(std::initializer_list<int64_t>{});
  return shape;
}

bool IsFullyKnown(const PartialShape& shape) {
  return shape.has_rank() && std::ranges::count(shape.dims(), kUnknownDim) == 0;
}

bool Compatible(const PartialShape& a, const PartialShape& b) {
  return !a.has_rank() || !b.has_rank() ||
         std::ranges::equal(a.dims(), b.dims(), [](auto x, auto y) { return Compatible(x, y); });
}

bool Compatible(const Type& a, const Type& b) {
  return a.dtype == b.dtype && Compatible(a.shape, b.shape);
}

PartialShape Generalize(const PartialShape& a, const PartialShape& b) {
  if (!a.has_rank() || !b.has_rank() || a.dims().size() != b.dims().size()) return {};
  Shape dims = a.dims();
  for (size_t i = 0; i < dims.size(); ++i) {
    if (dims[i] != b.dims()[i]) dims[i] = kUnknownDim;
  }
  return dims;
}

void CheckType(const Type& type) {
  if (type.dtype < DType::kFloat16 || type.dtype > DType::kBool) {
    Fail("%d is not a dtype", static_cast<int>(type.dtype));
  }
  if (!type.shape.has_rank()) return;
  Shape smallest = type.shape.dims();
  std::ranges::replace(smallest, kUnknownDim, 1);
  OrThrow(ByteSize(type.dtype, smallest));
  if (type.layout != Layout::kDense && smallest.empty()) Fail("a scalar has no rows to slice");
}

Types TypesOf(ValueSpan values) {
  Types types;
  for (const Value& value : values) types.push_back(value.type());
  return types;
}

std::string Describe(ValueSpan values) {
  return JoinFirstFew(values,
                      [](const Value& v) { return v.is_absent() ? "absent" : ToString(v.type()); });
}

std::string Describe(const Types& types) {
  return JoinFirstFew(types, [](const Type& type) { return ToString(type); });
}

}  // namespace gradpool::autodiff
