#include "gradpool/autodiff/value.h"

#include <atomic>

#include "autodiff/fail.h"
#include "autodiff/ops/infer.h"
#include "autodiff/types.h"
#include "autodiff/value_impl.h"

namespace gradpool::autodiff {
namespace {

template <typename T>
const T& PayloadAs(const Value& value, const char* wanted) {
  if (const T* payload = std::get_if<T>(&value.impl().payload)) return *payload;
  if (value.is_symbolic()) {
    Fail("this %s is being traced, and has no elements until its graph runs",
         ToString(value.type()));
  }
  Fail("expected %s, but this value is %s", wanted, ToString(value.type()));
}

// The deleter of a null pointer, which is room for an explanation that costs other values nothing.
struct Absence {
  std::string explanation;
  void operator()(const Value::Impl* /*null*/) const {}
};

}  // namespace

ValueShape::operator Shape() const {
  if (!IsFullyKnown(*this)) {
    Fail("the shape %s is not known until its graph runs; use Dimension or ZerosLike",
         ToString(*this));
  }
  return dims();
}

int64_t ValueShape::operator[](int64_t axis) const {
  const int64_t length = has_rank() ? dims()[ResolveAxis(axis, dims().size())] : kUnknownDim;
  if (length == kUnknownDim) {
    Fail("axis %d of the shape %s is not known until its graph runs; use Dimension", axis,
         ToString(*this));
  }
  return length;
}

Value NewValue(Context::Handle home, Type type, Payload payload) {
  static std::atomic<uint64_t> next_identity = 0;
  return Value(std::make_shared<const Value::Impl>(
      Value::Impl{next_identity.fetch_add(1, std::memory_order_relaxed), std::move(home),
                  std::move(type), std::move(payload)}));
}

Value OutlineOf(const Value& value) {
  // Below this, a stand-in takes more memory than the elements.
  constexpr size_t kWorthDropping = 256;
  const Tensor* tensor = std::get_if<Tensor>(&value.impl().payload);
  if (tensor != nullptr && tensor->byte_size() < kWorthDropping) return value;
  if (!IsFullyKnown(value.shape())) return value;
  return Tensor::Outline(value.dtype(), value.shape().dims());
}

Value FromGradient(const Gradient& gradient) {
  return std::visit([](const auto& content) { return Value(content); }, gradient);
}

Value::Value(Tensor tensor) {
  Type type{tensor.dtype(), tensor.shape()};
  if (type.shape.dims().size() > kMaxRank) CheckType(type);
  *this = NewValue(nullptr, std::move(type), std::move(tensor));
}

Value::Value(IndexedSlices slices) {
  CheckSlices(slices);
  Type type{slices.values.dtype(), *slices.dense_shape, Layout::kSparse};
  *this = NewValue(nullptr, std::move(type), SparseSum(std::move(slices)));
}

const Value::Impl& Value::impl() const {
  if (impl_ == nullptr) Fail("this value is absent%s", WhyAbsent());
  return *impl_;
}

Value Value::AbsentBecause(std::string explanation) {
  return Value(std::shared_ptr<const Impl>(nullptr, Absence{std::move(explanation)}));
}

std::string Value::WhyAbsent() const {
  const Absence* absence = std::get_deleter<Absence>(impl_);
  return absence == nullptr ? "" : " (" + absence->explanation + ")";
}

Value::operator bool() const {
  if (is_absent()) return false;
  if (dtype() != DType::kBool) return true;
  if (is_symbolic()) {
    Fail("this %s is being traced, so C++ cannot test it; use If, While or Select",
         ToString(type()));
  }
  if (NumElements(shape().dims()) != 1) {
    Fail("only a bool of one element is true or false, but this is %s; reduce it, or use Select",
         ToString(type()));
  }
  return item() != 0;
}

const Type& Value::type() const { return impl().type; }

bool Value::is_symbolic() const { return std::holds_alternative<Endpoint>(impl().payload); }

Context& Value::context() const {
  if (Context* context = impl().context()) return context->current();
  if (is_symbolic()) {
    Fail("this %s comes from a trace that has ended; return it from its branch, loop or function",
         ToString(type()));
  }
  Fail("this %s is a constant, and belongs to no context", ToString(type()));
}

const Tensor& Value::tensor() const { return PayloadAs<Tensor>(*this, "a tensor"); }

IndexedSlices Value::slices() const { return PayloadAs<SparseSum>(*this, "slices").Joined(); }

Gradient Value::tensor_or_slices() const {
  if (is_sparse()) return slices();
  return tensor();
}

double Value::item() const {
  if (tensor().size() != 1 || tensor().is_outline()) {
    Fail("expected one element, but this value is %s", ToString(type()));
  }
  return tensor().item();
}

}  // namespace gradpool::autodiff
