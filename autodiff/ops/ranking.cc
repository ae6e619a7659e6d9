// What evaluation and sampling need: the largest elements, and picking elements by position.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "autodiff/builtin_ops.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"

namespace gradpool::autodiff {
namespace {

// NaN ranks above every number, so that it is not hidden.
template <typename T>
bool Outranks(T a, T b) {
  return a > b || (std::isnan(a) && !std::isnan(b));
}

Types InferArgMax(const OpCall& call) {
  ExpectInputs(call, 1, Accept::kNumbers);
  const auto given = call.attributes.Get<int64_t>("axis");
  if (!call.inputs[0].shape().has_rank()) return {{DType::kInt64}};
  Shape dims = call.inputs[0].shape().dims();
  const size_t axis = ResolveAxis(given, dims.size());
  if (dims[axis] == 0) Fail("axis %d is empty, and so has no largest element", given);
  dims.erase(dims.begin() + axis);
  return {{DType::kInt64, dims}};
}

void ArgMaxKernel(const OpCall& call, Outputs out) {
  const Tensor& x = call.inputs[0].tensor();
  const size_t axis = ResolveAxis(call.attributes.Get<int64_t>("axis"), x.rank());
  const int64_t length = x.shape()[axis];
  const int64_t stride = DenseStrides(x.shape())[axis];
  VisitAccepted<Accept::kNumbers>(x.dtype(), [&]<typename T>(T) {
    ParallelFor(out[0].size(), length, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const T* line = x.values<T>().data() + i / stride * stride * length + i % stride;
        int64_t best = 0;
        for (int64_t j = 1; j < length; ++j) {
          if (Outranks(line[j * stride], line[best * stride])) best = j;
        }
        Elements<int64_t>(out[0])[i] = best;
      }
    });
  });
}

Types InferTopK(const OpCall& call) {
  const DType dtype = ExpectInputs(call, 1, Accept::kNumbers);
  const auto k = call.attributes.Get<int64_t>("k");
  const int64_t width = LastDim(call.inputs[0].shape());
  if (k < 0 || (width != kUnknownDim && k > width)) {
    Fail("k is %d, expected 0 to the length of the last axis", k);
  }
  const PartialShape shape = WithLastDim(WithoutLastDim(call.inputs[0].shape()), k);
  return {{dtype, shape}, {DType::kInt64, shape}};
}

void TopKKernel(const OpCall& call, Outputs out) {
  const int64_t width = call.inputs[0].shape()[-1];
  VisitAccepted<Accept::kNumbers>(out[0].dtype(), [&]<typename T>(T) {
    const T* x = Elements<T>(call.inputs[0]);
    ForEachRow(out[0], width, [&](int64_t row, int64_t k) {
      const T* line = x + row * width;
      std::vector<int64_t> order(width);
      std::iota(order.begin(), order.end(), 0);
      std::partial_sort(order.begin(), order.begin() + k, order.end(), [=](int64_t a, int64_t b) {
        return a < b ? !Outranks(line[b], line[a]) : Outranks(line[a], line[b]);
      });
      for (int64_t i = 0; i < k; ++i) {
        Elements<T>(out[0])[row * k + i] = line[order[i]];
        Elements<int64_t>(out[1])[row * k + i] = order[i];
      }
    });
  });
}

// The shape of what `indices` takes from `whole`.
PartialShape TakenShape(const Value& whole, const Value& indices) {
  CommonDType({indices}, Accept::kIndices);
  const PartialShape rows = Unify(WithoutLastDim(whole.shape()), WithoutLastDim(indices.shape()),
                                  "the axes before the last");
  return WithLastDim(rows, LastDim(indices.shape()));
}

// Calls `visit(i, position)` for each of `indices`, with its position among rows of `width`.
template <typename Visit>
void ForEachTaken(const Value& indices, int64_t width, Visit visit) {
  const Tensor wide = indices.tensor().Cast(DType::kInt64);
  for (int64_t i = 0; i < wide.size(); ++i) {
    const int64_t index = wide.values<int64_t>()[i];
    if (index < 0 || index >= width) Fail("index %d is out of range for %d columns", index, width);
    visit(i, i / wide.shape().back() * width + index);
  }
}

Types InferTakeAlong(const OpCall& call) {
  ExpectInputs(call, 2);
  return {{CommonDType({call.inputs[0]}, Accept::kNumbers),
           TakenShape(call.inputs[0], call.inputs[1])}};
}

void TakeAlongKernel(const OpCall& call, Outputs out) {
  VisitAccepted<Accept::kNumbers>(out[0].dtype(), [&]<typename T>(T) {
    const T* x = Elements<T>(call.inputs[0]);
    ForEachTaken(call.inputs[1], call.inputs[0].shape()[-1],
                 [&](int64_t i, int64_t position) { Elements<T>(out[0])[i] = x[position]; });
  });
}

// Adds input 0 where TakeAlong would find it in zeros shaped as input 2.
Types InferPutAlong(const OpCall& call) {
  ExpectInputs(call, 3);
  const Value& like = call.inputs[2];
  Unify(call.inputs[0].shape(), TakenShape(like, call.inputs[1]), "the values and the indices");
  return {{CommonDType({call.inputs[0], like}, Accept::kFloats), like.shape()}};
}

Payload PutAlongForward(const OpCall& call, const Type& type) {
  Tensor whole = Tensor::Zeros(type.dtype, type.shape.dims());
  VisitWideType(type.dtype, [&]<typename T>(T) {
    const T* x = Elements<T>(call.inputs[0]);
    ForEachTaken(call.inputs[1], whole.shape().back(),
                 [&](int64_t i, int64_t position) { Elements<T>(whole)[position] += x[i]; });
  });
  return whole;
}

Values TopKGradient(const Backward& b) {
  return {Apply("PutAlongLike", {b.dy(), b.y(1), b.like()})};
}

Values TakeAlongGradient(const Backward& b) {
  return {Apply("PutAlongLike", {b.dy(), b.x(1), b.like()})};
}

Values PutAlongGradient(const Backward& b) { return {TakeAlong(b.dy(), b.x(1))}; }

Types InferCumSum(const OpCall& call) {
  Types types = InferAsInput<Accept::kFloats>(call);
  LastDim(types[0].shape);
  call.attributes.Get<bool>("reverse");
  return types;
}

void CumSumKernel(const OpCall& call, Outputs out) {
  const bool reverse = call.attributes.Get<bool>("reverse");
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    const T* x = Elements<T>(call.inputs[0]);
    T* y = Elements<T>(out[0]);
    ForEachRow(out[0], 1, [&](int64_t row, int64_t width) {
      double sum = 0;
      for (int64_t i = 0; i < width; ++i) {
        const int64_t at = row * width + (reverse ? width - 1 - i : i);
        sum += x[at];
        y[at] = static_cast<T>(sum);
      }
    });
  });
}

Values CumSumGradient(const Backward& b) {
  return {CumSum(b.dy(), !b.attributes.Get<bool>("reverse"))};
}

Types InferPositions(const OpCall& call) {
  ExpectInputs(call, 1);
  const auto axis = call.attributes.Get<int64_t>("axis");
  const PartialShape& shape = call.inputs[0].shape();
  if (!shape.has_rank()) return {{DType::kInt64, {kUnknownDim}}};
  return {{DType::kInt64, {shape.dims()[ResolveAxis(axis, shape.dims().size())]}}};
}

void PositionsKernel(const OpCall& /*call*/, Outputs out) {
  std::iota(Elements<int64_t>(out[0]), Elements<int64_t>(out[0]) + out[0].size(), int64_t{0});
}

}  // namespace

OpList RankingOps() {
  return {
      {.name = "ArgMax",
       .attributes = {{"axis", int64_t{-1}}},
       .infer = InferArgMax,
       .kernel = ArgMaxKernel},
      {.name = "TopK",
       .attributes = {{"k"}},
       .infer = InferTopK,
       .kernel = TopKKernel,
       .gradient = Rule(kKeepInputShapes | kKeepOutputs, TopKGradient)},
      {.name = "TakeAlong",
       .infer = InferTakeAlong,
       .kernel = TakeAlongKernel,
       .gradient = Rule(kKeepSecondInput, TakeAlongGradient)},
      {.name = "PutAlongLike",
       .infer = InferPutAlong,
       .forward = PutAlongForward,
       .first_outline = 2,
       .gradient = Rule(kKeepSecondInput, PutAlongGradient)},
      {.name = "CumSum",
       .attributes = {{"reverse", false}},
       .infer = InferCumSum,
       .kernel = CumSumKernel,
       .gradient = Rule(kKeepNothing, CumSumGradient)},
      {.name = "Positions",
       .attributes = {{"axis"}},
       .infer = InferPositions,
       .kernel = PositionsKernel,
       .first_outline = 0},
  };
}

Value ArgMax(const Value& x, int64_t axis) { return Apply("ArgMax", {x}, {{"axis", axis}}); }

Largest TopK(const Value& x, int64_t k) {
  const Values outputs = ApplyForAll("TopK", {x}, {{"k", k}});
  return {outputs[0], outputs[1]};
}

Value TakeAlong(const Value& x, const Value& indices) { return Apply("TakeAlong", {x, indices}); }
Value CumSum(const Value& x, bool reverse) { return Apply("CumSum", {x}, {{"reverse", reverse}}); }
Value Positions(const Value& x, int64_t axis) { return Apply("Positions", {x}, {{"axis", axis}}); }

}  // namespace gradpool::autodiff
