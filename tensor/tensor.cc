#include "gradpool/tensor.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "base/memory/buffer.h"
#include "base/status.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

template <typename To, typename From>
To Convert(From value) {
  if constexpr (std::is_class_v<From>) {
    return Convert<To>(static_cast<float>(value));
  } else if constexpr (std::is_class_v<To>) {
    return To(static_cast<double>(value));
  } else if constexpr (std::is_floating_point_v<From> && std::is_signed_v<To> &&
                       std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    return value >= static_cast<From>(Limits::max()) ? Limits::max() : static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace

Tensor::Tensor(DType dtype, Shape shape) : shape_(std::move(shape)), size_(1), dtype_(dtype) {
  for (const int64_t dim : shape_) {
    const bool overflows = __builtin_mul_overflow(size_, dim, &size_);
    GP_CHECK(dim >= 0 && !overflows && size_ < (int64_t{1} << 59));
  }
}

Tensor Tensor::Uninitialized(DType dtype, Shape shape) {
  Tensor tensor(dtype, std::move(shape));
  tensor.data_ = AllocateBuffer(tensor.byte_size());
  return tensor;
}

Tensor Tensor::Zeros(DType dtype, Shape shape) {
  Tensor tensor = Uninitialized(dtype, std::move(shape));
  std::memset(tensor.mutable_data(), 0, tensor.byte_size());
  return tensor;
}

Tensor Tensor::Full(DType dtype, Shape shape, double value) {
  Tensor tensor = Uninitialized(dtype, std::move(shape));
  VisitDType(dtype, [&]<typename T>(T) {
    std::ranges::fill(tensor.mutable_values<T>(), Convert<T>(value));
  });
  return tensor;
}

Tensor Tensor::Adopt(DType dtype, Shape shape, void* data, std::shared_ptr<const void> owner) {
  Tensor tensor(dtype, std::move(shape));
  // A count of its own, so that tensors cut from one buffer are each exclusive.
  tensor.data_ = {std::make_shared<std::shared_ptr<const void>>(std::move(owner)),
                  static_cast<std::byte*>(data)};
  return tensor;
}

Tensor Tensor::Borrow(DType dtype, Shape shape, const void* data,
                      std::shared_ptr<const void> owner) {
  Tensor tensor(dtype, std::move(shape));
  tensor.data_ = {std::move(owner), static_cast<std::byte*>(const_cast<void*>(data))};
  tensor.borrowed_ = true;
  return tensor;
}

Tensor Tensor::Outline(DType dtype, Shape shape) { return {dtype, std::move(shape)}; }

double Tensor::item() const {
  RequireSize(1);
  return VisitDType(dtype_, [&]<typename T>(T) { return Convert<double>(values<T>()[0]); });
}

std::vector<double> Tensor::ToDoubles() const {
  const Tensor doubles = Cast(DType::kFloat64);
  return {doubles.values<double>().begin(), doubles.values<double>().end()};
}

bool Tensor::IsExclusive() const {
  if (borrowed_ || data_.use_count() != 1) return false;
  // use_count() is a relaxed load. Dropping a copy acquires, which orders the caller's writes after
  // the reads of the threads that have let go.
  std::shared_ptr<std::byte>(data_).reset();
  return true;
}

Tensor Tensor::Clone() const {
  Tensor copy = Uninitialized(dtype_, shape_);
  std::copy_n(data(), byte_size(), copy.mutable_data());
  return copy;
}

Tensor Tensor::Reshape(Shape shape) const {
  Tensor view(dtype_, std::move(shape));
  RequireSize(view.size_);
  view.data_ = data_;
  view.borrowed_ = borrowed_;
  return view;
}

Tensor Tensor::Rows(int64_t begin, int64_t end) const {
  GP_CHECK(rank() > 0 && 0 <= begin && begin <= end && end <= shape_[0]);
  Shape shape = shape_;
  shape[0] = end - begin;
  Tensor view(dtype_, std::move(shape));
  const size_t row_bytes = shape_[0] == 0 ? 0 : byte_size() / shape_[0];
  view.data_ = {data_, data_.get() + begin * row_bytes};
  view.borrowed_ = borrowed_;
  return view;
}

Tensor Tensor::Cast(DType dtype) const {
  if (dtype == dtype_) return *this;
  Tensor result = Uninitialized(dtype, shape_);
  if (dtype == DType::kFloat32 && SizeOf(dtype_) == 2) {
    kernels::Load(dtype_, data(), 1.0F, result.mutable_values<float>());
  } else if (dtype_ == DType::kFloat32 && SizeOf(dtype) == 2) {
    kernels::Store(values<float>(), dtype, result.mutable_data());
  } else {
    VisitDType(dtype_, [&]<typename From>(From) {
      VisitDType(dtype, [&]<typename To>(To) {
        std::ranges::transform(values<From>(), result.mutable_values<To>().begin(),
                               [](From value) { return Convert<To>(value); });
      });
    });
  }
  return result;
}

void Tensor::RequireSize(size_t count) const {
  if (count == static_cast<size_t>(size_)) return;
  absl::FPrintF(stderr, "gradpool: a tensor %s was used as one of %d elements\n", Describe(*this),
                count);
  std::abort();
}

void Tensor::WrongType(DType asked) const {
  absl::FPrintF(stderr, "gradpool: a tensor %s was read as %s\n", Describe(*this),
                DTypeName(asked));
  std::abort();
}

std::string Describe(const Tensor& tensor) {
  return DTypeName(tensor.dtype()) + ToString(tensor.shape());
}

}  // namespace gradpool
