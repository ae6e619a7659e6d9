// Ops that move elements without changing them.
#include <algorithm>
#include <numeric>

#include "autodiff/builtin_ops.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"

namespace gradpool::autodiff {
namespace {

// Keeps a mistaken attribute from asking for billions of outputs.
constexpr int64_t kMaxParts = 1 << 16;

// A list attribute with an entry for each axis.
Shape PerAxis(const OpCall& call, const char* name) {
  const Ints& list = call.attributes.Get<Ints>(name);
  if (list.size() > kMaxRank)
    Fail("%s has %d entries, and the limit is %d", name, list.size(), kMaxRank);
  return {list.begin(), list.end()};
}

View Whole(const Tensor& tensor) { return {0, DenseStrides(tensor.shape())}; }

Types InferReshape(const OpCall& call) {
  const DType dtype = ExpectInputs(call, 1, Accept::kAnything);
  Shape dims = PerAxis(call, "shape");
  CheckType({dtype, dims});
  const int64_t free_axes = std::ranges::count(dims, kUnknownDim);
  if (free_axes > 1) Fail("shape %s has more than one -1", ToString(dims));
  if (!IsFullyKnown(call.inputs[0].shape())) return {{dtype, dims}};
  const int64_t size = NumElements(call.inputs[0].shape().dims());
  const int64_t fixed = std::abs(NumElements(dims));
  if (free_axes == 0 ? size != fixed : fixed == 0 || size % fixed != 0) {
    Fail("%d elements do not make shape %s", size, ToString(dims));
  }
  if (free_axes == 1) *std::ranges::find(dims, kUnknownDim) = size / fixed;
  return {{dtype, dims}};
}

Types InferReshapeLike(const OpCall& call) {
  const DType dtype = ExpectInputs(call, 2, Accept::kAnything);
  const PartialShape& from = call.inputs[0].shape();
  const PartialShape& to = call.inputs[1].shape();
  if (IsFullyKnown(from) && IsFullyKnown(to)) {
    Unify(NumElements(from.dims()), NumElements(to.dims()), "the numbers of elements");
  }
  return {{dtype, to}};
}

// Merges all the axes before the last, whose lengths a trace may not know.
Types InferAsMatrix(const OpCall& call) {
  const DType dtype = ExpectInputs(call, 1, Accept::kAnything);
  const PartialShape rows = WithoutLastDim(call.inputs[0].shape());
  // An empty last axis lets the others be of any size.
  CheckType({DType::kBool, rows});
  return {{dtype,
           {IsFullyKnown(rows) ? NumElements(rows.dims()) : kUnknownDim,
            LastDim(call.inputs[0].shape())}}};
}

Payload ReshapeForward(const OpCall& call, const Type& type) {
  return call.inputs[0].tensor().Reshape(type.shape.dims());
}

Values ReshapeGradient(const Backward& b) { return {Apply("ReshapeLike", {b.dy(), b.like()})}; }

Shape Permutation(const OpCall& call) {
  Shape perm = PerAxis(call, "perm");
  for (auto axis = perm.begin(); axis != perm.end(); ++axis) {
    *axis = static_cast<int64_t>(ResolveAxis(*axis, perm.size()));
    if (std::find(perm.begin(), axis, *axis) != axis) Fail("perm names axis %d twice", *axis);
  }
  return perm;
}

Shape Permuted(const Shape& dims, Shape perm) {
  for (int64_t& axis : perm) axis = dims[axis];
  return perm;
}

Types InferTranspose(const OpCall& call) {
  const DType dtype = ExpectInputs(call, 1, Accept::kAnything);
  const Shape perm = Permutation(call);
  return {{dtype, Permuted(DimsOfRank(call, 0, perm.size()), perm)}};
}

void TransposeKernel(const OpCall& call, Outputs out) {
  const Tensor& x = call.inputs[0].tensor();
  CopyBlock(out[0].shape(), x, {0, Permuted(DenseStrides(x.shape()), Permutation(call))}, out[0],
            Whole(out[0]));
}

Values TransposeGradient(const Backward& b) {
  const Ints& perm = b.attributes.Get<Ints>("perm");
  Ints inverse(perm.size());
  for (int64_t i = 0; i < std::ssize(perm); ++i) inverse[ResolveAxis(perm[i], perm.size())] = i;
  return {Transpose(b.dy(), inverse)};
}

size_t AxisOf(const OpCall& call, size_t rank) {
  return ResolveAxis(call.attributes.Get<int64_t>("axis"), rank);
}

// The shape of the inputs from `first` on, laid end to end.
PartialShape Concatenated(const OpCall& call, size_t first) {
  const ValueSpan parts = call.inputs.subspan(first);
  const auto ranked = std::ranges::find_if(parts, &PartialShape::has_rank, &Value::shape);
  if (ranked == parts.end()) return {};
  const size_t rank = ranked->shape().dims().size();
  const size_t axis = AxisOf(call, rank);
  Shape whole(rank, kUnknownDim);
  whole[axis] = 0;
  for (size_t i = first; i < call.inputs.size(); ++i) {
    const Shape dims = DimsOfRank(call, i, rank);
    for (size_t d = 0; d < rank; ++d) {
      if (d != axis) whole[d] = Unify(whole[d], dims[d], "dimensions off the axis");
    }
    if (whole[axis] == kUnknownDim || dims[axis] == kUnknownDim) {
      whole[axis] = kUnknownDim;
    } else if (__builtin_add_overflow(whole[axis], dims[axis], &whole[axis])) {
      Fail("the size of the result overflows");
    }
  }
  return whole;
}

Types InferConcat(const OpCall& call) {
  ExpectAtLeast(call, 1);
  return {{CommonDType(call.inputs, Accept::kAnything), Concatenated(call, 0)}};
}

void ConcatKernel(const OpCall& call, Outputs out) {
  const size_t axis = AxisOf(call, out[0].rank());
  View target = Whole(out[0]);
  for (const Value& input : call.inputs) {
    const Tensor& part = input.tensor();
    CopyBlock(part.shape(), part, Whole(part), out[0], target);
    target.offset += part.shape()[axis] * target.strides[axis];
  }
}

Values ConcatGradient(const Backward& b) {
  Values inputs = {b.dy()};
  for (size_t i = 0; i < b.num_inputs(); ++i) inputs.push_back(b.like(i));
  return ApplyForAll("SplitLike", inputs, b.attributes);
}

Types InferSplit(const OpCall& call) {
  Type part{ExpectInputs(call, 1, Accept::kAnything), call.inputs[0].shape()};
  const auto count = call.attributes.Get<int64_t>("num_split");
  if (count < 1 || count > kMaxParts) Fail("num_split is %d, expected 1 to %d", count, kMaxParts);
  if (part.shape.has_rank()) {
    Shape dims = part.shape.dims();
    int64_t& length = dims[AxisOf(call, dims.size())];
    if (length != kUnknownDim) {
      if (length % count != 0) Fail("%d does not split into %d equal parts", length, count);
      length /= count;
    }
    part.shape = std::move(dims);
  }
  return Types(count, part);
}

// Cuts input 0 into parts shaped as the other inputs.
Types InferSplitLike(const OpCall& call) {
  ExpectAtLeast(call, 2);
  const DType dtype = CommonDType(call.inputs, Accept::kAnything);
  Unify(call.inputs[0].shape(), Concatenated(call, 1), "the whole and the sum of its parts");
  Types parts;
  for (const Value& like : call.inputs.subspan(1)) parts.push_back({dtype, like.shape()});
  return parts;
}

void SplitKernel(const OpCall& call, Outputs out) {
  const Tensor& x = call.inputs[0].tensor();
  const size_t axis = AxisOf(call, x.rank());
  View source = Whole(x);
  for (Tensor& part : out) {
    CopyBlock(part.shape(), x, source, part, Whole(part));
    source.offset += part.shape()[axis] * source.strides[axis];
  }
}

Values SplitGradient(const Backward& b) {
  Values parts;
  for (size_t i = 0; i < b.kept_outputs.size(); ++i) parts.push_back(b.dy(i));
  return {Concat(parts, b.attributes.Get<int64_t>("axis"))};
}

// The shape of the block of input `index` that "begin" and "size" describe.
Shape BlockOf(const OpCall& call, size_t index) {
  const Shape begin = PerAxis(call, "begin");
  Shape size = PerAxis(call, "size");
  Unify(std::ssize(begin), std::ssize(size), "the lengths of begin and size");
  const Shape dims = DimsOfRank(call, index, begin.size());
  for (size_t i = 0; i < dims.size(); ++i) {
    const bool known = dims[i] != kUnknownDim;
    if (begin[i] < 0 || size[i] < -1 ||
        (known && std::max<int64_t>(size[i], 0) > dims[i] - begin[i])) {
      Fail("begin %s and size %s reach outside axis %d", ToString(begin), ToString(size), i);
    }
    if (size[i] == -1 && known) size[i] = dims[i] - begin[i];
  }
  return size;
}

View BlockStart(const OpCall& call, const Tensor& whole) {
  View view = Whole(whole);
  const Ints& begin = call.attributes.Get<Ints>("begin");
  view.offset = std::inner_product(begin.begin(), begin.end(), view.strides.begin(), int64_t{0});
  return view;
}

Op SliceOp() {
  return {.name = "Slice",
          .attributes = {{"begin"}, {"size"}},
          .infer = [](const OpCall& call) -> Types {
            return {{ExpectInputs(call, 1, Accept::kAnything), BlockOf(call, 0)}};
          },
          .kernel =
              [](const OpCall& call, Outputs out) {
                const Tensor& x = call.inputs[0].tensor();
                CopyBlock(out[0].shape(), x, BlockStart(call, x), out[0], Whole(out[0]));
              },
          .gradient = Rule(kKeepInputShapes, [](const Backward& b) -> Values {
            return {Apply("PadLike", {b.dy(), b.like()}, b.attributes)};
          })};
}

// Puts input 0 where Slice would find it in zeros shaped as input 1.
Op PadLike() {
  return {.name = "PadLike",
          .attributes = {{"begin"}, {"size"}},
          .infer = [](const OpCall& call) -> Types {
            const DType dtype = ExpectInputs(call, 2, Accept::kAnything);
            Unify(call.inputs[0].shape(), BlockOf(call, 1), "the shapes of the block");
            return {{dtype, call.inputs[1].shape()}};
          },
          .forward = [](const OpCall& call, const Type& type) -> Payload {
            const Tensor& block = call.inputs[0].tensor();
            Tensor whole = Tensor::Zeros(type.dtype, type.shape.dims());
            CopyBlock(block.shape(), block, Whole(block), whole, BlockStart(call, whole));
            return whole;
          },
          .first_outline = 1,
          .gradient = Rule(kKeepNothing, [](const Backward& b) -> Values {
            return {Apply("Slice", {b.dy()}, b.attributes)};
          })};
}

}  // namespace

OpList ArrayOps() {
  return {
      {.name = "Reshape",
       .attributes = {{"shape"}},
       .infer = InferReshape,
       .forward = ReshapeForward,
       .gradient = Rule(kKeepInputShapes, ReshapeGradient)},
      {.name = "ReshapeLike",
       .infer = InferReshapeLike,
       .forward = ReshapeForward,
       .first_outline = 1,
       .gradient = Rule(kKeepInputShapes, ReshapeGradient)},
      {.name = "AsMatrix",
       .infer = InferAsMatrix,
       .forward = ReshapeForward,
       .gradient = Rule(kKeepInputShapes, ReshapeGradient)},
      {.name = "Transpose",
       .attributes = {{"perm"}},
       .infer = InferTranspose,
       .kernel = TransposeKernel,
       .gradient = Rule(kKeepNothing, TransposeGradient)},
      {.name = "Concat",
       .attributes = {{"axis"}},
       .infer = InferConcat,
       .kernel = ConcatKernel,
       .gradient = Rule(kKeepInputShapes, ConcatGradient)},
      {.name = "Split",
       .attributes = {{"axis"}, {"num_split"}},
       .infer = InferSplit,
       .kernel = SplitKernel,
       .gradient = Rule(kKeepOutputShapes, SplitGradient)},
      {.name = "SplitLike",
       .attributes = {{"axis"}},
       .infer = InferSplitLike,
       .kernel = SplitKernel,
       .first_outline = 1,
       .gradient = Rule(kKeepOutputShapes, SplitGradient)},
      SliceOp(),
      PadLike(),
  };
}

Value Reshape(const Value& x, const Ints& shape) {
  return Apply("Reshape", {x}, {{"shape", shape}});
}

Value Transpose(const Value& x, const Ints& perm) {
  return Apply("Transpose", {x}, {{"perm", perm}});
}

Value Concat(ValueSpan parts, int64_t axis) { return Apply("Concat", parts, {{"axis", axis}}); }

Values Split(const Value& x, int64_t axis, int64_t num_split) {
  return ApplyForAll("Split", {x}, {{"axis", axis}, {"num_split", num_split}});
}

Value Slice(const Value& x, const Ints& begin, const Ints& size) {
  return Apply("Slice", {x}, {{"begin", begin}, {"size", size}});
}

}  // namespace gradpool::autodiff
