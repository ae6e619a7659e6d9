// Ops on rows, and on IndexedSlices.
#include <algorithm>
#include <numeric>

#include "autodiff/builtin_ops.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"

namespace gradpool::autodiff {
namespace {

// The shape of `table` with its first axis replaced by the axes of `leading`.
PartialShape WithLeading(const PartialShape& leading, const PartialShape& table) {
  if (table.has_rank() && table.dims().empty()) Fail("a scalar has no rows");
  if (!leading.has_rank() || !table.has_rank()) return {};
  Shape dims = leading.dims();
  dims.insert(dims.end(), table.dims().begin() + 1, table.dims().end());
  return dims;
}

// The shape of the rows of `table` that `indices` names.
PartialShape Gathered(const Value& table, const Value& indices) {
  CommonDType({indices}, Accept::kIndices);
  return WithLeading(indices.shape(), table.shape());
}

// As int64 of rank 1. Throws unless all are below `rows` and, if they must be, not negative.
Tensor FlatIndices(const Value& value, int64_t rows, bool allow_negative) {
  Tensor indices = value.tensor().Cast(DType::kInt64).Reshape({value.tensor().size()});
  for (const int64_t index : indices.values<int64_t>()) {
    if (index >= rows || (index < 0 && !allow_negative)) {
      Fail("index %d is out of range for %d rows", index, rows);
    }
  }
  return indices;
}

// Slices can hold 16-bit floats too, as the gradient of such a table does.
DType SlicesDType(ValueSpan values) {
  const DType dtype = CommonDType(values, Accept::kAnything);
  if (!IsFloat(dtype)) Fail("got %s, expected floats", DTypeName(dtype));
  return dtype;
}

const SparseSum& SumOf(const Value& value) { return std::get<SparseSum>(value.impl().payload); }

Types InferGather(const OpCall& call) {
  ExpectInputs(call, 2);
  return {{call.inputs[0].dtype(), Gathered(call.inputs[0], call.inputs[1])}};
}

// With `kZerosIfNegative`, a negative index gives a row of zeros.
template <bool kZerosIfNegative>
void GatherKernel(const OpCall& call, Outputs out) {
  const Tensor& table = call.inputs[0].tensor();
  const Tensor indices = FlatIndices(call.inputs[1], table.shape()[0], kZerosIfNegative);
  if (out[0].size() == 0) return;
  const size_t width = out[0].byte_size() / indices.size();
  std::byte* row = out[0].mutable_data();
  for (const int64_t index : indices.values<int64_t>()) {
    row = index < 0 ? std::fill_n(row, width, std::byte{0})
                    : std::copy_n(table.data() + index * width, width, row);
  }
}

Values GatherGradient(const Backward& b) { return {MakeSlices(b.dy(), b.x(1), b.like(0))}; }

Types InferSegmentSum(const OpCall& call) {
  ExpectInputs(call, 2);
  const Value& data = call.inputs[0];
  DimsOfRank(call, 1, 1);
  Unify(data.shape(), Gathered(data, call.inputs[1]), "the data and a row for each id");
  const auto segments = call.attributes.Get<int64_t>("num_segments");
  if (segments < 0) Fail("num_segments is %d, expected 0 or more", segments);
  return {{CommonDType({data}, Accept::kFloats), WithLeading({segments}, data.shape())}};
}

Payload SegmentSumForward(const OpCall& call, const Type& type) {
  Tensor sums = Tensor::Zeros(type.dtype, type.shape.dims());
  const Tensor ids = FlatIndices(call.inputs[1], sums.shape()[0], /*allow_negative=*/true);
  AddRows(call.inputs[0].tensor(), ids.values<int64_t>(), sums);
  return sums;
}

Values SegmentSumGradient(const Backward& b) {
  return {Apply("SegmentGather", {b.dy(), b.x(1)}, b.attributes)};
}

Values SegmentGatherGradient(const Backward& b) {
  return {Apply("UnsortedSegmentSum", {b.dy(), b.x(1)}, b.attributes)};
}

Types SlicesLike(const Value& like) {
  return {{SlicesDType({like}), like.shape(), Layout::kSparse}};
}

Types InferSlicesOfInput(const OpCall& call) {
  ExpectInputs(call, 1);
  return SlicesLike(call.inputs[0]);
}

Types InferMakeSlices(const OpCall& call) {
  ExpectInputs(call, 3);
  const Value& like = call.inputs[2];
  SlicesDType({call.inputs[0], like});
  Unify(call.inputs[0].shape(), Gathered(like, call.inputs[1]),
        "the values and a row for each index");
  return SlicesLike(like);
}

Payload MakeSlicesForward(const OpCall& call, const Type& type) {
  const Shape& dense_shape = type.shape.dims();
  Tensor indices = FlatIndices(call.inputs[1], dense_shape[0], /*allow_negative=*/false);
  Tensor values = call.inputs[0].tensor().Reshape(WithLeading({indices.size()}, type.shape).dims());
  return SparseSum({std::move(indices), std::move(values), dense_shape});
}

Payload EmptySlicesForward(const OpCall& /*call*/, const Type& type) {
  return SparseSum({Tensor::Zeros(DType::kInt64, {0}),
                    Tensor::Zeros(type.dtype, WithLeading({0}, type.shape).dims()),
                    type.shape.dims()});
}

Payload ToSlicesForward(const OpCall& call, const Type& type) {
  Tensor indices = Tensor::Uninitialized(DType::kInt64, {type.shape.dims()[0]});
  std::iota(Elements<int64_t>(indices), Elements<int64_t>(indices) + indices.size(), 0);
  return SparseSum({std::move(indices), call.inputs[0].tensor(), type.shape.dims()});
}

// The one input of an op that takes only slices.
const Value& SlicesInput(const OpCall& call) {
  ExpectInputs(call, 1);
  SlicesDType(call.inputs);
  if (!call.inputs[0].is_sparse()) Fail("expected slices");
  return call.inputs[0];
}

Op ToDenseOp() {
  return {.name = "ToDense",
          .infer = [](const OpCall& call) -> Types {
            const Value& slices = SlicesInput(call);
            return {{slices.dtype(), slices.shape()}};
          },
          .forward = [](const OpCall& call, const Type& type) -> Payload {
            Tensor dense = Tensor::Zeros(type.dtype, type.shape.dims());
            SumOf(call.inputs[0]).AddTo(dense);
            return dense;
          },
          .takes_any_layout = true,
          .gradient = Rule(kKeepNothing, [](const Backward& b) -> Values { return {b.dy()}; })};
}

Op IndicesOfOp() {
  return {.name = "IndicesOf",
          .infer = [](const OpCall& call) -> Types {
            SlicesInput(call);
            return {{DType::kInt64, {kUnknownDim}}};
          },
          .forward = [](const OpCall& call, const Type&) -> Payload {
            return Coalesce(call.inputs[0].slices()).indices;
          },
          .takes_any_layout = true};
}

Op ValuesOfOp() {
  return {.name = "ValuesOf",
          .infer = [](const OpCall& call) -> Types {
            const Value& slices = SlicesInput(call);
            return {{slices.dtype(), WithLeading({kUnknownDim}, slices.shape())}};
          },
          .forward = [](const OpCall& call, const Type&) -> Payload {
            return Coalesce(call.inputs[0].slices()).values;
          },
          .takes_any_layout = true,
          .gradient = Rule(kKeepInputs, [](const Backward& b) -> Values {
            return {MakeSlices(b.dy(), IndicesOf(b.x()), b.like())};
          })};
}

// Adds slices to a tensor or to other slices, and keeps that layout.
Types InferAddSlices(const OpCall& call) {
  ExpectInputs(call, 2);
  const DType dtype = SlicesDType(call.inputs);
  const Type& first = call.inputs[0].type();
  if (first.layout == Layout::kHistory || !call.inputs[1].is_sparse()) {
    Fail("expected a tensor or slices, and then slices");
  }
  return {{dtype, Unify(first.shape, call.inputs[1].shape(), "the shapes"), first.layout}};
}

Payload AddSlicesForward(const OpCall& call, const Type& type) {
  if (type.layout == Layout::kSparse) {
    SparseSum sum = SumOf(call.inputs[0]);
    sum.Add(SumOf(call.inputs[1]));
    return sum;
  }
  Tensor sum = call.inputs[0].tensor().Clone();
  SumOf(call.inputs[1]).AddTo(sum);
  return sum;
}

Values SameForAll(const Backward& b) { return Values(b.num_inputs(), b.request.upstream[0]); }

}  // namespace

OpList SparseOps() {
  return {
      {.name = "Gather",
       .infer = InferGather,
       .kernel = GatherKernel<false>,
       .gradient = Rule(kKeepSecondInput, GatherGradient)},
      {.name = "UnsortedSegmentSum",
       .attributes = {{"num_segments"}},
       .infer = InferSegmentSum,
       .forward = SegmentSumForward,
       .gradient = Rule(kKeepSecondInput, SegmentSumGradient)},
      {.name = "SegmentGather",
       .attributes = {{"num_segments"}},
       .infer = InferGather,
       .kernel = GatherKernel<true>,
       .gradient = Rule(kKeepSecondInput, SegmentGatherGradient)},
      {.name = "MakeSlices",
       .infer = InferMakeSlices,
       .forward = MakeSlicesForward,
       .first_outline = 2,
       .gradient = Rule(kKeepSecondInput,
                        [](const Backward& b) -> Values { return {Gather(b.dy(), b.x(1))}; })},
      {.name = "EmptySlicesLike",
       .infer = InferSlicesOfInput,
       .forward = EmptySlicesForward,
       .first_outline = 0},
      {.name = "ToSlices",
       .infer = InferSlicesOfInput,
       .forward = ToSlicesForward,
       .gradient = Rule(kKeepNothing, SameForAll)},
      {.name = "AddSlices",
       .infer = InferAddSlices,
       .forward = AddSlicesForward,
       .takes_any_layout = true,
       .gradient = Rule(kKeepNothing, SameForAll)},
      ToDenseOp(),
      IndicesOfOp(),
      ValuesOfOp(),
  };
}

Value Gather(const Value& params, const Value& indices) {
  return Apply("Gather", {params, indices});
}

Value UnsortedSegmentSum(const Value& data, const Value& ids, int64_t num_segments) {
  return Apply("UnsortedSegmentSum", {data, ids}, {{"num_segments", num_segments}});
}

Value MakeSlices(const Value& values, const Value& indices, const Value& like) {
  return Apply("MakeSlices", {values, indices, like});
}

Value EmptySlicesLike(const Value& like) { return Apply("EmptySlicesLike", {like}); }
Value IndicesOf(const Value& slices) { return Apply("IndicesOf", {slices}); }
Value ValuesOf(const Value& slices) { return Apply("ValuesOf", {slices}); }
Value ToSlices(const Value& x) { return x.is_sparse() ? x : Apply("ToSlices", {x}); }

Value ToDense(const Value& x) {
  return x.type().layout == Layout::kDense ? x : Apply("ToDense", {x});
}

Value Accumulate(const Value& a, const Value& b) {
  if (!a || !b) return a ? a : b;
  if (b.is_sparse()) return Apply("AddSlices", {a, b});
  if (a.is_sparse()) return Apply("AddSlices", {b, a});
  // There is no arithmetic in 16 bits, but such a value can be cast twice and so get two gradients.
  const DType wide = WideType(a.dtype());
  return wide == a.dtype() ? Add(a, b) : Cast(Add(Cast(a, wide), Cast(b, wide)), a.dtype());
}

}  // namespace gradpool::autodiff
