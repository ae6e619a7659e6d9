// What ops take and give.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "gradpool/tensor.h"

namespace gradpool::autodiff {

class Context;

// How a value is stored. Whatever its layout, it stands for the dense tensor of its shape.
enum class Layout : uint8_t {
  kDense,
  kSparse,   // IndexedSlices. An op that needs a tensor makes them dense by itself.
  kHistory,  // A loop variable at each iteration, which only the loop's gradient reads.
};

// A value's shape, which can stand where a Shape is needed: Tensor::Zeros(x.dtype(), x.shape()).
class ValueShape : public PartialShape {
 public:
  using PartialShape::PartialShape;
  ValueShape(PartialShape shape) : PartialShape(std::move(shape)) {}

  // Each throws if a trace does not know what it asks for. A negative axis counts from the end.
  operator Shape() const;
  int64_t operator[](int64_t axis) const;
};

// What is known of a value before it is computed.
struct Type {
  DType dtype = DType::kFloat32;
  ValueShape shape;
  Layout layout = Layout::kDense;

  bool operator==(const Type&) const = default;
};

using Types = absl::InlinedVector<Type, 1>;

// "float32[?, 3]", or "slices of float32[9, 3]".
std::string ToString(const Type& type);
using gradpool::ToString;

// An immutable handle, cheap to copy. It is concrete (it has elements), symbolic (the output of a
// node in a graph that is being traced), or absent. An op runs in the context of its operands.
//
// A concrete value may outlive its context, and is then a constant.
class Value {
 public:
  struct Impl;

  // Absent, as is the gradient of something that the target does not depend on. Any use of an
  // absent value, other than testing it, throws.
  Value() = default;
  // A constant, which belongs to no context and can be used in all. It shares the elements, which
  // must not change while a tape or a graph holds them.
  Value(Tensor tensor);
  // Throws unless there is a dense_shape, and the indices and rows fit it.
  Value(IndexedSlices slices);
  explicit Value(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

  bool is_absent() const { return impl_ == nullptr; }

  // For a bool, such as `loss < 0.01`, its element. Throws if it is being traced or has not exactly
  // one. For any other value, whether it is there: a gradient of zero is true, and absent is false.
  explicit operator bool() const;

  const Type& type() const;
  DType dtype() const { return type().dtype; }
  const ValueShape& shape() const { return type().shape; }
  bool is_sparse() const { return type().layout == Layout::kSparse; }
  bool is_symbolic() const;

  // Where ops on this value run now. Throws for a constant.
  Context& context() const;

  // The elements. Each throws unless the value is concrete and of that layout.
  const Tensor& tensor() const;
  IndexedSlices slices() const;
  Gradient tensor_or_slices() const;
  // Throws unless the value is a tensor of one element.
  double item() const;

  // For the library's own use.
  const Impl& impl() const;
  // An absent value whose uses fail with this explanation, and " (EXPLANATION)" or nothing.
  static Value AbsentBecause(std::string explanation);
  std::string WhyAbsent() const;

 private:
  std::shared_ptr<const Impl> impl_;
};

using Values = absl::InlinedVector<Value, 2>;
using ValueSpan = absl::Span<const Value>;

}  // namespace gradpool::autodiff
