// Products of matrices.
#include "autodiff/builtin_ops.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"
#include "autodiff/ops/vector_math.h"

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
                             BroadcastStrides(b.batch.dims(), batch.size())};
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    T* result = Elements<T>(out[0]);
    ForEachRun(batch, strides, [&](const Run& run) {
      const auto matrix = [&](size_t input, int64_t i, int64_t size) {
        return Elements<T>(call.inputs[input]) + (run.offset[input] + i * run.stride[input]) * size;
      };
      for (int64_t i = 0; i < run.length; ++i, result += product.m * product.n) {
        Multiply(product, matrix(0, i, product.m * product.k), matrix(1, i, product.k * product.n),
                 result);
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

}  // namespace

OpList MatrixOps() { return {ProductOp<kPlain>(), ProductOp<kBatched>()}; }

Value MatMul(const Value& a, const Value& b, Transposed transposed) {
  return kPlain(a, b, transposed);
}

Value BatchMatMul(const Value& a, const Value& b, Transposed transposed) {
  return kBatched(a, b, transposed);
}

}  // namespace gradpool::autodiff
