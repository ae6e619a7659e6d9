#include "python/binding/arrays.h"

#include <numpy/arrayobject.h>

#include <atomic>
#include <cstring>
#include <memory>
#include <thread>
#include <utility>

#include "python/binding/call.h"

namespace gradpool::python {
namespace {

struct Loan {
  nb::object array;
  std::thread::id lender = std::this_thread::get_id();
  Loan* next = nullptr;
};

// gRPC's threads must never wait for the GIL, so they leave their loans here. It has no lock that
// a fork could catch held.
std::atomic<Loan*> returned = nullptr;

void Return(Loan* loan) {
  // A thread's id may be reused by one that Python has never seen.
  const bool has_gil = loan->lender == std::this_thread::get_id() &&
                       Unlocked::Current() == nullptr && PyGILState_GetThisThreadState() != nullptr;
  if (has_gil) {
    delete loan;
    return;
  }
  loan->next = returned.load();
  while (!returned.compare_exchange_weak(loan->next, loan)) {
  }
}

// Borrowed. ml_dtypes is imported only once it is needed.
PyObject* BFloat16() {
  static PyObject* dtype = nullptr;  // The GIL guards it; an initializer's lock could deadlock.
  if (dtype == nullptr) {
    const nb::object scalar = nb::module_::import_("ml_dtypes").attr("bfloat16");
    dtype = nb::module_::import_("numpy").attr("dtype")(scalar).release().ptr();
  }
  return dtype;
}

PyArray_Descr* AsDescription(PyObject* dtype) { return reinterpret_cast<PyArray_Descr*>(dtype); }
PyArrayObject* AsArray(PyObject* array) { return reinterpret_cast<PyArrayObject*>(array); }

constexpr std::pair<DType, int> kNumPysOwn[] = {
    {DType::kFloat32, NPY_FLOAT32}, {DType::kInt64, NPY_INT64}, {DType::kFloat64, NPY_FLOAT64},
    {DType::kFloat16, NPY_FLOAT16}, {DType::kInt32, NPY_INT32}, {DType::kBool, NPY_BOOL},
    {DType::kInt64, NPY_LONGLONG}};

DType DTypeOfArray(const PyArrayObject* array) {
  for (const auto& [dtype, number] : kNumPysOwn) {
    if (number == PyArray_TYPE(array)) return dtype;
  }
  if (PyArray_TYPE(array) == AsDescription(BFloat16())->type_num) return DType::kBFloat16;
  throw nb::type_error("the array's dtype is not one that gradpool has");
}

// A new reference.
PyArray_Descr* DescriptionOf(DType wanted) {
  for (const auto& [dtype, number] : kNumPysOwn) {
    if (dtype == wanted) return PyArray_DescrFromType(number);
  }
  return AsDescription(Py_NewRef(BFloat16()));
}

bool IsPlain(PyObject* array) {
  return PyArray_CheckExact(array) && PyArray_ISCARRAY_RO(AsArray(array));
}

PyArrayObject* RequirePlain(nb::handle array) {
  if (!IsPlain(array.ptr())) throw nb::type_error("it is not a contiguous and aligned array");
  return AsArray(array.ptr());
}

// Whether `values` is a dict, each of whose values is a plain array of the dtype for its key.
bool AreReady(nb::handle values, const nb::dict& dtypes) {
  if (!PyDict_CheckExact(values.ptr())) return false;
  Py_ssize_t position = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  while (PyDict_Next(values.ptr(), &position, &key, &value) != 0) {
    if (!PyUnicode_CheckExact(key) || !IsPlain(value)) return false;
    const PyArray_Descr* wanted = AsDescription(PyDict_GetItem(dtypes.ptr(), key));
    if (PyArray_DESCR(AsArray(value)) != wanted) return false;
  }
  return true;
}

// Unlike ==, it needs no temporary and finds a NaN equal to itself.
bool SameBits(nb::handle left, nb::handle right) {
  PyArrayObject* a = RequirePlain(left);
  PyArrayObject* b = RequirePlain(right);
  return DTypeOfArray(a) == DTypeOfArray(b) && PyArray_SAMESHAPE(a, b) &&
         std::memcmp(PyArray_DATA(a), PyArray_DATA(b), PyArray_NBYTES(a)) == 0;
}

}  // namespace

Tensor BorrowArray(nb::handle array) {
  PyArrayObject* plain = RequirePlain(array);
  const DType dtype = DTypeOfArray(plain);
  Shape shape(PyArray_DIMS(plain), PyArray_DIMS(plain) + PyArray_NDIM(plain));
  Unwrap(ByteSize(dtype, shape));
  std::shared_ptr<Loan> loan(new Loan{nb::borrow(array)}, Return);
  return Tensor::Borrow(dtype, std::move(shape), PyArray_DATA(plain), std::move(loan));
}

std::span<const std::byte> BytesOfArray(nb::handle array) {
  PyArrayObject* plain = RequirePlain(array);
  return {static_cast<const std::byte*>(PyArray_DATA(plain)),
          static_cast<size_t>(PyArray_NBYTES(plain))};
}

nb::object ToArray(Tensor tensor) {
  auto* held = new Tensor(std::move(tensor));
  nb::capsule owner(held, [](void* dropped) noexcept { delete static_cast<Tensor*>(dropped); });
  // NumPy wants an address even where there are no elements.
  static std::max_align_t nothing;
  void* data = held->size() == 0 ? static_cast<void*>(&nothing) : held->mutable_data();
  nb::object array = nb::steal(PyArray_NewFromDescr(
      &PyArray_Type, DescriptionOf(held->dtype()), held->rank(), held->shape().data(),
      /*strides=*/nullptr, data, NPY_ARRAY_CARRAY, /*obj=*/nullptr));
  if (!array.is_valid() ||
      PyArray_SetBaseObject(AsArray(array.ptr()), owner.release().ptr()) != 0) {
    throw nb::python_error();
  }
  return array;
}

void BindArrays(nb::module_& module) {
  if (PyArray_ImportNumPyAPI() != 0) throw nb::python_error();
  module.def("are_ready", AreReady, nb::arg().none(), nb::arg());
  module.def("same_bits", SameBits);
}

void ReleaseReturnedArrays() {
  for (Loan* loan = returned.exchange(nullptr); loan != nullptr;) {
    delete std::exchange(loan, loan->next);
  }
}

}  // namespace gradpool::python
