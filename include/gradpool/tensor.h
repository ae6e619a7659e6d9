// Dense tensors and sparse slices.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "gradpool/dtype.h"
#include "gradpool/shape.h"

namespace gradpool {

// A dense, row-major array. A Tensor is a handle: copies share their elements, and Clone makes new
// ones. Any number of threads may read the elements while none writes.
//
// Breaking a stated requirement aborts. Check shapes from outside with ByteSize first.
class Tensor {
 public:
  // float32, of shape [0].
  Tensor() = default;

  static Tensor Uninitialized(DType dtype, Shape shape);
  static Tensor Zeros(DType dtype, Shape shape);
  static Tensor Full(DType dtype, Shape shape, double value);

  // Tensor::Of<float>({2, 2}, {1, 2, 3, 4}). Requires one value for each element.
  template <typename T>
  static Tensor Of(Shape shape, const std::vector<T>& values) {
    Tensor tensor = Uninitialized(DTypeOf<T>(), std::move(shape));
    tensor.RequireSize(values.size());
    std::copy(values.begin(), values.end(), tensor.mutable_values<T>().begin());
    return tensor;
  }
  template <typename T>
  static Tensor Vector(const std::vector<T>& values) {
    return Of<T>({static_cast<int64_t>(values.size())}, values);
  }
  // Tensor::Vector({1.f, 2.f}) has the dtype of its numbers.
  template <typename T>
  static Tensor Vector(std::initializer_list<T> values) {
    return Vector(std::vector<T>(values));
  }
  template <typename T>
  static Tensor Scalar(T value) {
    return Of<T>({}, std::vector<T>(1, value));
  }

  // Uses the memory at `data`, aligned for the dtype, and holds `owner` for as long as it does.
  // The tensor takes over those bytes: gradpool may write to them.
  static Tensor Adopt(DType dtype, Shape shape, void* data, std::shared_ptr<const void> owner);
  // As Adopt, but gradpool only reads. `owner` may be released on any thread.
  static Tensor Borrow(DType dtype, Shape shape, const void* data,
                       std::shared_ptr<const void> owner);
  // A dtype and a shape with no elements behind them, to describe a tensor that is elsewhere.
  static Tensor Outline(DType dtype, Shape shape);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  // The number of elements.
  int64_t size() const { return size_; }
  size_t byte_size() const { return size_ * SizeOf(dtype_); }
  // Whether the elements are missing. A tensor of no elements is never an outline.
  bool is_outline() const { return data_ == nullptr && size_ > 0; }

  const std::byte* data() const { return data_.get(); }
  std::byte* mutable_data() { return data_.get(); }

  // Require that T is the dtype's type.
  template <typename T>
  std::span<const T> values() const {
    if (dtype_ != DTypeOf<T>()) WrongType(DTypeOf<T>());
    return {reinterpret_cast<const T*>(data()), static_cast<size_t>(size_)};
  }
  template <typename T>
  std::span<T> mutable_values() {
    if (dtype_ != DTypeOf<T>()) WrongType(DTypeOf<T>());
    return {reinterpret_cast<T*>(mutable_data()), static_cast<size_t>(size_)};
  }

  // The value of a tensor of one element, whatever its dtype.
  double item() const;
  std::vector<double> ToDoubles() const;

  // Whether the elements may be overwritten with no other handle or lender seeing it.
  bool IsExclusive() const;

  Tensor Clone() const;
  // Shares the elements. Requires the same number of them.
  Tensor Reshape(Shape shape) const;
  // Rows [begin, end) of the first axis. Shares the elements.
  Tensor Rows(int64_t begin, int64_t end) const;
  // Shares the elements if the dtype is the same. Floats round to nearest; from float to integer
  // the value is truncated and clamped, and NaN becomes 0.
  Tensor Cast(DType dtype) const;

 private:
  Tensor(DType dtype, Shape shape);
  void RequireSize(size_t count) const;
  [[noreturn]] void WrongType(DType asked) const;

  std::shared_ptr<std::byte> data_;
  Shape shape_ = {0};
  int64_t size_ = 0;
  DType dtype_ = DType::kFloat32;
  bool borrowed_ = false;
};

// "float32[2, 3]".
std::string Describe(const Tensor& tensor);

// Some rows of a larger tensor: row i of `values` belongs to row indices[i]. Indices may come in
// any order, and the rows of a repeated index add up.
struct IndexedSlices {
  Tensor indices;  // int64, of rank 1.
  Tensor values;
  std::optional<Shape> dense_shape;  // That of the larger tensor, if known.
};

using Gradient = std::variant<Tensor, IndexedSlices>;

using NamedTensors = std::map<std::string, Tensor>;
using NamedGradients = std::map<std::string, Gradient>;

}  // namespace gradpool
