#include "python/binding/arrays.h"

#include <nanobind/ndarray.h>

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "python/binding/call.h"

namespace gradpool::python {
namespace {

struct Loan {
  Py_buffer view = {};
  std::thread::id lender = std::this_thread::get_id();
  Loan* next = nullptr;
};

// gRPC's threads must never wait for the GIL, so they leave their loans here. It has no lock that
// a fork could catch held.
std::atomic<Loan*> returned = nullptr;

void Release(Loan* loan) {
  PyBuffer_Release(&loan->view);
  delete loan;
}

void Return(Loan* loan) {
  // A thread's id may be reused by one that Python has never seen.
  const bool has_gil = loan->lender == std::this_thread::get_id() &&
                       Unlocked::Current() == nullptr && PyGILState_GetThisThreadState() != nullptr;
  if (has_gil) return Release(loan);
  loan->next = returned.load();
  while (!returned.compare_exchange_weak(loan->next, loan)) {
  }
}

// The buffer protocol has no bfloat16, so it travels as uint16.
DType DTypeOfBuffer(const Py_buffer& view) {
  switch (view.format[0]) {
    case 'e':
      return DType::kFloat16;
    case 'H':
      return DType::kBFloat16;
    case 'f':
      return DType::kFloat32;
    case 'd':
      return DType::kFloat64;
    case 'i':
    case 'l':
    case 'q':
      return view.itemsize == 4 ? DType::kInt32 : DType::kInt64;
    case '?':
      return DType::kBool;
    default:
      throw nb::type_error("the array's dtype or alignment is not one that gradpool has");
  }
}

nb::dlpack::dtype ArrayDType(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  Code code = IsFloat(dtype) ? Code::Float : Code::Int;
  if (dtype == DType::kBool) code = Code::Bool;
  if (dtype == DType::kBFloat16) code = Code::UInt;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * SizeOf(dtype)), 1};
}

}  // namespace

Tensor BorrowArray(nb::handle array) {
  constexpr int kFlags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT;
  const std::shared_ptr<Loan> loan(new Loan, Return);
  Py_buffer& view = loan->view;
  if (PyObject_GetBuffer(array.ptr(), &view, kFlags) != 0) {
    PyErr_Clear();
    if (!array.attr("dtype").attr("name").equal(nb::str("bfloat16"))) {
      throw nb::type_error("the array is not contiguous");
    }
    const nb::object bits = array.attr("view")("uint16");
    if (PyObject_GetBuffer(bits.ptr(), &view, kFlags) != 0) throw nb::python_error();
  }
  const DType dtype = DTypeOfBuffer(view);
  Shape shape(view.shape, view.shape + view.ndim);
  Unwrap(ByteSize(dtype, shape));
  return Tensor::Borrow(dtype, std::move(shape), view.buf, loan);
}

nb::object ToArray(Tensor tensor) {
  // NumPy wants an address even where there are no elements.
  static std::max_align_t nothing;
  void* data = tensor.size() == 0 ? static_cast<void*>(&nothing) : tensor.mutable_data();
  const std::vector<size_t> shape(tensor.shape().begin(), tensor.shape().end());
  const DType dtype = tensor.dtype();
  const nb::capsule owner(new Tensor(std::move(tensor)),
                          [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  nb::object array =
      nb::ndarray<nb::numpy>(data, shape.size(), shape.data(), owner, nullptr, ArrayDType(dtype))
          .cast(nb::rv_policy::reference);
  if (dtype != DType::kBFloat16) return array;
  return array.attr("view")(nb::module_::import_("ml_dtypes").attr("bfloat16"));
}

void ReleaseReturnedArrays() {
  for (Loan* loan = returned.exchange(nullptr); loan != nullptr;) {
    Release(std::exchange(loan, loan->next));
  }
}

}  // namespace gradpool::python
