#include "autodiff/ops/infer.h"

namespace gradpool::autodiff {

void ExpectInputs(const OpCall& call, size_t count) {
  if (call.inputs.size() != count) Fail("got %d inputs, expected %d", call.inputs.size(), count);
}

void ExpectAtLeast(const OpCall& call, size_t count) {
  if (call.inputs.size() < count) {
    Fail("got %d inputs, expected at least %d", call.inputs.size(), count);
  }
}

void ExpectInputsBetween(const OpCall& call, size_t least, size_t most) {
  if (call.inputs.size() < least || call.inputs.size() > most) {
    Fail("got %d inputs, expected %d to %d", call.inputs.size(), least, most);
  }
}

DType CommonDType(ValueSpan values, Accept accept) {
  const DType dtype = values[0].dtype();
  for (const Value& value : values.subspan(1)) {
    if (value.dtype() != dtype) {
      Fail("%s and %s do not mix; Cast one of them", DTypeName(dtype), DTypeName(value.dtype()));
    }
  }
  const bool is_float = dtype == DType::kFloat32 || dtype == DType::kFloat64;
  const bool is_index = dtype == DType::kInt32 || dtype == DType::kInt64;
  if (accept == Accept::kFloats && !is_float) {
    Fail("got %s, expected float32 or float64", DTypeName(dtype));
  }
  if (accept == Accept::kIndices && !is_index) {
    Fail("got %s, expected int32 or int64", DTypeName(dtype));
  }
  if (accept == Accept::kNumbers && !is_float && !is_index) {
    Fail("got %s, expected float32, float64, int32 or int64", DTypeName(dtype));
  }
  return dtype;
}

DType ExpectInputs(const OpCall& call, size_t count, Accept accept) {
  ExpectInputs(call, count);
  return CommonDType(call.inputs, accept);
}

Shape DimsOfRank(const OpCall& call, size_t index, size_t rank) {
  const PartialShape& shape = call.inputs[index].shape();
  if (!shape.has_rank()) return Shape(rank, kUnknownDim);
  if (shape.dims().size() != rank) {
    Fail("input %d has rank %d, expected %d", index, shape.dims().size(), rank);
  }
  return shape.dims();
}

size_t ResolveAxis(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count) Fail("there is no axis %d in rank %d", axis, rank);
  return axis < 0 ? axis + count : axis;
}

int64_t Unify(int64_t a, int64_t b, const char* what) {
  if (!Compatible(a, b)) Fail("%s differ: %d and %d", what, a, b);
  return a == kUnknownDim ? b : a;
}

PartialShape Unify(const PartialShape& a, const PartialShape& b, const char* what) {
  if (!Compatible(a, b)) Fail("%s differ: %s and %s", what, ToString(a), ToString(b));
  if (!a.has_rank() || !b.has_rank()) return a.has_rank() ? a : b;
  Shape dims = a.dims();
  for (size_t i = 0; i < dims.size(); ++i) dims[i] = Unify(dims[i], b.dims()[i], what);
  return dims;
}

PartialShape Broadcast(const PartialShape& a, const PartialShape& b) {
  if (!a.has_rank() || !b.has_rank()) return {};
  const bool a_is_longer = a.dims().size() >= b.dims().size();
  Shape dims = (a_is_longer ? a : b).dims();
  const Shape& shorter = (a_is_longer ? b : a).dims();
  int64_t* dim = dims.data() + (dims.size() - shorter.size());
  for (const int64_t other : shorter) {
    if (*dim == 1 || (*dim == kUnknownDim && other != 1)) {
      *dim = other;
    } else if (other != 1 && !Compatible(*dim, other)) {
      Fail("shapes %s and %s do not broadcast", ToString(a), ToString(b));
    }
    ++dim;
  }
  return dims;
}

int64_t LastDim(const PartialShape& shape) {
  if (!shape.has_rank()) return kUnknownDim;
  if (shape.dims().empty()) Fail("a scalar has no last axis");
  return shape.dims().back();
}

PartialShape WithoutLastDim(const PartialShape& shape) {
  LastDim(shape);
  if (!shape.has_rank()) return {};
  return Shape(shape.dims().begin(), shape.dims().end() - 1);
}

PartialShape WithLastDim(const PartialShape& shape, int64_t dim) {
  if (!shape.has_rank()) return {};
  Shape dims = shape.dims();
  dims.push_back(dim);
  return dims;
}

Types InferSameShapes(const OpCall& call) {
  const DType dtype = ExpectInputs(call, 2, Accept::kFloats);
  return {{dtype, Unify(call.inputs[0].shape(), call.inputs[1].shape(), "the shapes")}};
}

}  // namespace gradpool::autodiff
