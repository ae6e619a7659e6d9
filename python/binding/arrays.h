// Tensors to and from NumPy arrays, with no copy either way. All of these require the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <span>

#include "gradpool/tensor.h"

namespace gradpool::python {

// Reads the array's memory in place, and keeps the array alive while it does. The tensor may be
// dropped on any thread. Throws unless the array is contiguous, aligned and of a gradpool dtype.
Tensor BorrowArray(nanobind::handle array);

// Throws as BorrowArray does.
std::span<const std::byte> BytesOfArray(nanobind::handle array);

// A writable array that shares the tensor's elements.
nanobind::object ToArray(Tensor tensor);

// Must come before any other use of arrays.
void BindArrays(nanobind::module_& module);

// Lets go of the arrays whose tensors were dropped by threads that did not hold the GIL.
void ReleaseReturnedArrays();

}  // namespace gradpool::python
