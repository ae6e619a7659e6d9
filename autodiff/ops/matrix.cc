// Products of matrices.
#include <algorithm>

#include "autodiff/builtin_ops.h"
#include "autodiff/ops/blas.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"

namespace gradpool::autodiff {
namespace {

// The two ops differ only in their names and in the ranks that they take.
struct Flavor {
  const char* op;
  const char* transpose_a;
  const char* transpose_b;
  bool batched;

  Transposed Flags(const Attributes& attributes) const {
    return {attributes.Get<bool>(transpose_a), attributes.Get<bool>(transpose_b)};
  }
  Value operator()(const Value& a, const Value& b, Transposed transposed) const {
    return Apply(op, {a, b}, {{transpose_a, transposed.a}, {transpose_b, transposed.b}});
  }
};

constexpr Flavor kPlain{"MatMul", "transpose_a", "transpose_b", false};
constexpr Flavor kBatched{"BatchMatMul", "adj_x", "adj_y", true};

// An operand as the product sees it, after any transposition.
struct Matrices {
  PartialShape batch;
  int64_t rows = kUnknownDim;
  int64_t columns = kUnknownDim;
};

Matrices Operand(const OpCall& call, size_t index, bool transposed, bool batched) {
  const PartialShape& shape = call.inputs[index].shape();
  if (batched && !shape.has_rank()) return {};
  const size_t rank = batched ? std::max<size_t>(shape.dims().size(), 2) : 2;
  Shape dims = DimsOfRank(call, index, rank);
  Matrices matrices{.rows = dims[rank - 2], .columns = dims[rank - 1]};
  if (transposed) std::swap(matrices.rows, matrices.columns);
  dims.resize(rank - 2);
  matrices.batch = std::move(dims);
  return matrices;
}

template <const Flavor& kFlavor>
Types Infer(const OpCall& call) {
  const DType dtype = ExpectInputs(call, 2, Accept::kFloats);
  const Transposed transposed = kFlavor.Flags(call.attributes);
  const Matrices a = Operand(call, 0, transposed.a, kFlavor.batched);
  const Matrices b = Operand(call, 1, transposed.b, kFlavor.batched);
  Unify(a.columns, b.rows, "the inner dimensions");
  const PartialShape batch = Broadcast(a.batch, b.batch);
  if (!batch.has_rank()) return {{dtype}};
  Shape dims = batch.dims();
  dims.insert(dims.end(), {a.rows, b.columns});
  return {{dtype, dims}};
}

template <const Flavor& kFlavor>
void Kernel(const OpCall& call, Outputs out) {
  if (out[0].size() == 0) return;
  const Transposed transposed = kFlavor.Flags(call.attributes);
  const Matrices a = Operand(call, 0, transposed.a, kFlavor.batched);
  const Matrices b = Operand(call, 1, transposed.b, kFlavor.batched);
  const Product product{a.rows, a.columns, b.columns, transposed.a, transposed.b};
  const Shape batch(out[0].shape().begin(), out[0].shape().end() - 2);
  const Strides strides[] = {BroadcastStrides(a.batch.dims(), batch.size()),
                             BroadcastStrides(b.batch.dims(), batch.size()), DenseStrides(batch)};
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    const T* left = Elements<T>(call.inputs[0]);
    const T* right = Elements<T>(call.inputs[1]);
    T* result = Elements<T>(out[0]);
    const int64_t m = product.m, k = product.k, n = product.n;
    if (NumElements(batch) == 1) return Multiply(product, left, right, result);
    CheckMatrixSide(std::max({m, k, n}));
    ForEachRunInParallel(batch, strides, ProductCost(m, k, n), [&](const Run& run) {
      for (int64_t i = 0; i < run.length; ++i) {
        const auto index = [&](size_t operand) {
          return run.offset[operand] + i * run.stride[operand];
        };
        MultiplyHere(product, left + index(0) * m * k, right + index(1) * k * n,
                     result + index(2) * m * n);
      }
    });
  });
}

template <const Flavor& kFlavor>
Values ProductGradient(const Backward& back) {
  const auto [ta, tb] = kFlavor.Flags(back.attributes);
  const Value dy = back.dy();
  Values gradients(2);
  if (back.needs(0)) {
    const Value b = back.x(1);
    gradients[0] = ta ? kFlavor(b, dy, {tb, true}) : kFlavor(dy, b, {false, !tb});
  }
  if (back.needs(1)) {
    const Value a = back.x(0);
    gradients[1] = tb ? kFlavor(dy, a, {true, ta}) : kFlavor(a, dy, {!ta, false});
  }
  for (size_t i = 0; kFlavor.batched && i < gradients.size(); ++i) {
    if (gradients[i]) gradients[i] = back.Unbroadcast(gradients[i], i);
  }
  return gradients;
}

template <const Flavor& kFlavor>
Op ProductOp() {
  return {
      .name = kFlavor.op,
      .attributes = {{kFlavor.transpose_a, Transposed().a}, {kFlavor.transpose_b, Transposed().b}},
      .infer = Infer<kFlavor>,
      .kernel = Kernel<kFlavor>,
      .gradient = Rule(kKeepInputs, ProductGradient<kFlavor>)};
}

// The inputs are x, the kernel and perhaps a bias.
Types InferLinear(const OpCall& call) {
  ExpectInputsBetween(call, 2, 3);
  const DType dtype = CommonDType(call.inputs, Accept::kFloats);
  const Shape kernel = DimsOfRank(call, 1, 2);
  Unify(LastDim(call.inputs[0].shape()), kernel[0], "the inner dimensions");
  const int64_t biases = call.inputs.size() > 2 ? DimsOfRank(call, 2, 1)[0] : kUnknownDim;
  const int64_t outputs = Unify(kernel[1], biases, "the numbers of outputs and of biases");
  return {{dtype, WithLastDim(WithoutLastDim(call.inputs[0].shape()), outputs)}};
}

void LinearKernel(const OpCall& call, Outputs out) {
  if (out[0].size() == 0) return;
  const Shape& kernel = call.inputs[1].tensor().shape();
  const bool has_bias = call.inputs.size() > 2;
  if (has_bias) {
    const Shape& shape = out[0].shape();
    CopyBlock(shape, call.inputs[2].tensor(), {0, BroadcastStrides({kernel[1]}, shape.size())},
              out[0], {0, DenseStrides(shape)});
  }
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    Multiply(
        {.m = out[0].size() / kernel[1], .k = kernel[0], .n = kernel[1], .accumulate = has_bias},
        Elements<T>(call.inputs[0]), Elements<T>(call.inputs[1]), Elements<T>(out[0]));
  });
}

Values LinearGradient(const Backward& b) {
  const Value dy = Apply("AsMatrix", {b.dy()});
  Values gradients(b.num_inputs());
  if (b.needs(0)) gradients[0] = Apply("ReshapeLike", {MatMul(dy, b.x(1), {.b = true}), b.like(0)});
  if (b.needs(1)) gradients[1] = MatMul(Apply("AsMatrix", {b.x(0)}), dy, {.a = true});
  if (b.num_inputs() > 2 && b.needs(2)) gradients[2] = Sum(dy, 0);
  return gradients;
}

}  // namespace

OpList MatrixOps() {
  return {ProductOp<kPlain>(),
          ProductOp<kBatched>(),
          {.name = "Linear",
           .infer = InferLinear,
           .kernel = LinearKernel,
           .gradient = Rule(kKeepInputs, LinearGradient)}};
}

Value Linear(const Value& x, const Value& kernel) { return Apply("Linear", {x, kernel}); }

Value Linear(const Value& x, const Value& kernel, const Value& bias) {
  return Apply("Linear", {x, kernel, bias});
}

Value MatMul(const Value& a, const Value& b, Transposed transposed) {
  return kPlain(a, b, transposed);
}

Value BatchMatMul(const Value& a, const Value& b, Transposed transposed) {
  return kBatched(a, b, transposed);
}

}  // namespace gradpool::autodiff
