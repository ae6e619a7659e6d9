// Reducing along axes, and repeating along them: each is the other's gradient.
#include <algorithm>
#include <cmath>
#include <limits>

#include "autodiff/builtin_ops.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"
#include "autodiff/ops/vector_math.h"

namespace gradpool::autodiff {
namespace {

std::vector<AttributeDefinition> ReductionAttributes() { return {{"axes"}, {"keep_dims", false}}; }

// `dims` after the reduction that the attributes describe. With no "axes" it is over all of them.
Shape Reduced(const Shape& dims, const Attributes& attributes, bool keep_dims) {
  const bool all = attributes.Find("axes") == nullptr;
  absl::InlinedVector<bool, 8> reduced(dims.size(), all);
  for (const int64_t axis : all ? Ints() : attributes.Get<Ints>("axes")) {
    if (std::exchange(reduced[ResolveAxis(axis, dims.size())], true)) {
      Fail("axis %d is given twice", axis);
    }
  }
  Shape result;
  for (size_t i = 0; i < dims.size(); ++i) {
    if (keep_dims || !reduced[i]) result.push_back(reduced[i] ? 1 : dims[i]);
  }
  return result;
}

PartialShape Reduced(const PartialShape& shape, const Attributes& attributes) {
  const bool keep_dims = attributes.Get<bool>("keep_dims");
  if (shape.has_rank()) return Reduced(shape.dims(), attributes, keep_dims);
  return keep_dims || attributes.Find("axes") ? PartialShape() : ScalarShape();
}

template <Accept kAccept>
Types InferReduction(const OpCall& call) {
  const DType dtype = ExpectInputs(call, 1, kAccept);
  return {{dtype, Reduced(call.inputs[0].shape(), call.attributes)}};
}

// Combines each element of x into the one of `totals` that broadcasts to it.
template <typename T, typename Total, typename Combine>
void Fold(const Tensor& x, Tensor& totals, Combine combine) {
  ForEachBroadcastRun({&x, &totals}, [&](const Run& run) {
    const T* in = x.values<T>().data() + run.offset[0];
    Total* total = Elements<Total>(totals) + run.offset[1];
    const int64_t length = run.length;
    if (run.stride[1] != 0) {
      // Only a sum widens its elements, and a bias's gradient is such a sum.
      if constexpr (!std::is_same_v<T, Total>) {
        return Vectorized<T>().add_to_doubles(in, total, length);
      }
      for (int64_t i = 0; i < length; ++i) total[i] = combine(total[i], Total{in[i]});
      return;
    }
    // Separate lanes, so that no step waits for the one before.
    constexpr int64_t kLanes = 8;
    int64_t done = 0;
    Total result = *total;
    if (length >= kLanes) {
      Total lanes[kLanes];
      std::copy_n(in, kLanes, lanes);
      for (done = kLanes; done + kLanes <= length; done += kLanes) {
        for (int64_t i = 0; i < kLanes; ++i) lanes[i] = combine(lanes[i], Total{in[done + i]});
      }
      for (const Total lane : lanes) result = combine(result, lane);
    }
    for (; done < length; ++done) result = combine(result, Total{in[done]});
    *total = result;
  });
}

// Sums x to `kept`, a shape that broadcasts to x's. Floats are summed in double.
Tensor WideSum(const Tensor& x, const Shape& kept) {
  Tensor totals = Tensor::Zeros(IsFloat(x.dtype()) ? DType::kFloat64 : x.dtype(), kept);
  VisitAccepted<Accept::kNumbers>(x.dtype(), [&]<typename T>(T) {
    using Total = std::conditional_t<std::is_integral_v<T>, T, double>;
    Fold<T, Total>(x, totals, [](Total a, Total b) -> Total { return Wrapping(a) + Wrapping(b); });
  });
  return totals;
}

Shape KeptShape(const Value& whole, const Attributes& attributes) {
  return Reduced(whole.shape().dims(), attributes, /*keep_dims=*/true);
}

// How many elements of `whole` go into each of a reduction's results.
double Multiplicity(const Shape& whole, const Shape& kept) {
  return static_cast<double>(NumElements(whole)) / static_cast<double>(NumElements(kept));
}

template <bool kMean>
Payload SumForward(const OpCall& call, const Type& type) {
  const Tensor& x = call.inputs[0].tensor();
  Tensor totals = WideSum(x, KeptShape(call.inputs[0], call.attributes));
  if (kMean) {
    kernels::Divide(totals.mutable_values<double>(), Multiplicity(x.shape(), totals.shape()));
  }
  return totals.Cast(type.dtype).Reshape(type.shape.dims());
}

Payload MaxForward(const OpCall& call, const Type& type) {
  Tensor largest = Tensor::Full(type.dtype, KeptShape(call.inputs[0], call.attributes),
                                -std::numeric_limits<double>::infinity());
  VisitAccepted<Accept::kNumbers>(type.dtype, [&]<typename T>(T) {
    Fold<T, T>(call.inputs[0].tensor(), largest,
               [](T a, T b) { return a < b || std::isnan(b) ? b : a; });
  });
  return largest.Reshape(type.shape.dims());
}

Values MaxGradient(const Backward& b) {
  const Value x = b.x();
  const Value ties = Cast(Equal(x, Spread(b.y(), x, b.attributes)), x.dtype());
  return {ties * Spread(b.dy() / Apply("Sum", {ties}, b.attributes), x, b.attributes)};
}

Tensor Repeated(const Tensor& x, const Shape& shape) {
  Tensor result = Tensor::Uninitialized(x.dtype(), shape);
  CopyBlock(shape, x, {0, BroadcastStrides(x.shape(), shape.size())}, result,
            {0, DenseStrides(shape)});
  return result;
}

Types InferSpread(const OpCall& call) {
  const DType dtype = ExpectInputs(call, 2, Accept::kFloats);
  const PartialShape& whole = call.inputs[1].shape();
  Unify(call.inputs[0].shape(), Reduced(whole, call.attributes), "the reduced shapes");
  return {{dtype, whole}};
}

template <bool kMean>
Payload SpreadForward(const OpCall& call, const Type& type) {
  Tensor x = call.inputs[0].tensor().Reshape(KeptShape(call.inputs[1], call.attributes));
  if (kMean) {
    x = x.Clone();
    VisitWideType(x.dtype(), [&]<typename T>(T) {
      const auto divisor = static_cast<T>(Multiplicity(type.shape.dims(), x.shape()));
      kernels::Divide(x.mutable_values<T>(), divisor);
    });
  }
  return Repeated(x, type.shape.dims());
}

// Sum and Spread, or Mean and SpreadMean.
template <bool kMean>
void AddReductionPair(OpList& ops) {
  static constexpr const char* kReduce = kMean ? "Mean" : "Sum";
  static constexpr const char* kSpread = kMean ? "SpreadMean" : "Spread";
  ops.push_back({.name = kReduce,
                 .attributes = ReductionAttributes(),
                 .infer = InferReduction<(kMean ? Accept::kFloats : Accept::kNumbers)>,
                 .forward = SumForward<kMean>,
                 .gradient = Rule(kKeepInputShapes, [](const Backward& b) -> Values {
                   return {Apply(kSpread, {b.dy(), b.like()}, b.attributes)};
                 })});
  ops.push_back({.name = kSpread,
                 .attributes = ReductionAttributes(),
                 .infer = InferSpread,
                 .forward = SpreadForward<kMean>,
                 .first_outline = 1,
                 .gradient = Rule(kKeepNothing, [](const Backward& b) -> Values {
                   return {Apply(kReduce, {b.dy()}, b.attributes)};
                 })});
}

// The output is as input 1, and input `kSmall` must broadcast to the other.
template <size_t kSmall>
Types InferBroadcastPair(const OpCall& call) {
  const DType dtype = ExpectInputs(call, 2, Accept::kFloats);
  const PartialShape& large = call.inputs[1 - kSmall].shape();
  Unify(Broadcast(call.inputs[kSmall].shape(), large), large, "the broadcast shapes");
  return {{dtype, call.inputs[1].shape()}};
}

Payload SumLikeForward(const OpCall& call, const Type& type) {
  const Tensor& x = call.inputs[0].tensor();
  const Shape& shape = type.shape.dims();
  return x.size() == NumElements(shape) ? x.Reshape(shape) : WideSum(x, shape).Cast(type.dtype);
}

Value Reduce(const char* op, const Value& x) { return Apply(op, {x}, {{"keep_dims", false}}); }

Value Reduce(const char* op, const Value& x, const Ints& axes, bool keep_dims) {
  return Apply(op, {x}, {{"axes", axes}, {"keep_dims", keep_dims}});
}

}  // namespace

OpList ReductionOps() {
  OpList ops = {
      {.name = "Max",
       .attributes = ReductionAttributes(),
       .infer = InferReduction<Accept::kNumbers>,
       .forward = MaxForward,
       .gradient = Rule(kKeepInputs | kKeepOutputs, MaxGradient)},
      {.name = "SumLike",
       .infer = InferBroadcastPair<1>,
       .forward = SumLikeForward,
       .first_outline = 1,
       .gradient = Rule(kKeepInputShapes,
                        [](const Backward& b) -> Values {
                          return {Apply("BroadcastLike", {b.dy(), b.like()})};
                        })},
      {.name = "BroadcastLike",
       .infer = InferBroadcastPair<0>,
       .forward = [](const OpCall& call, const Type& type) -> Payload {
         return Repeated(call.inputs[0].tensor(), type.shape.dims());
       },
       .first_outline = 1,
       .gradient = Rule(kKeepInputShapes,
                        [](const Backward& b) -> Values { return {b.Unbroadcast(b.dy(), 0)}; })},
  };
  AddReductionPair<false>(ops);
  AddReductionPair<true>(ops);
  return ops;
}

Value Sum(const Value& x) { return Reduce("Sum", x); }
Value Mean(const Value& x) { return Reduce("Mean", x); }
Value Max(const Value& x) { return Reduce("Max", x); }

Value Sum(const Value& x, const Ints& axes, bool keep_dims) {
  return Reduce("Sum", x, axes, keep_dims);
}

Value Mean(const Value& x, const Ints& axes, bool keep_dims) {
  return Reduce("Mean", x, axes, keep_dims);
}

Value Max(const Value& x, const Ints& axes, bool keep_dims) {
  return Reduce("Max", x, axes, keep_dims);
}

Value SumLike(const Value& x, const Value& like) { return Apply("SumLike", {x, like}); }

Value Spread(const Value& x, const Value& like, const Attributes& reduction) {
  return Apply("Spread", {x, like}, reduction);
}

}  // namespace gradpool::autodiff
