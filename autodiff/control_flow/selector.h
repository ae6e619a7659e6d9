#pragma once

#include "autodiff/fail.h"
#include "autodiff/types.h"

namespace gradpool::autodiff {

// Throws unless the value that steers a branch or a loop is a scalar of `dtype`.
inline void CheckSelector(const char* what, const Type& type, DType dtype) {
  const Type expected{dtype, ScalarShape()};
  if (!Compatible(type, expected) || type.layout != Layout::kDense) {
    Fail("%s is %s, expected %s", what, ToString(type), ToString(expected));
  }
}

}  // namespace gradpool::autodiff
