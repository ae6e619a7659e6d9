// Scaled dot-product attention. The weights exist only for a block of queries at a time, and the
// gradient computes them again, so memory grows with the length and not with its square.
#include <algorithm>
#include <cmath>
#include <limits>

#include "autodiff/builtin_ops.h"
#include "autodiff/ops/blas.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"
#include "autodiff/ops/vector_math.h"

namespace gradpool::autodiff {
namespace {

// The inputs are the queries, the keys, the values and perhaps a mask. AttentionGrad has the
// output's gradient before them.
enum AttentionInput : size_t { kQueries, kKeys, kValues, kMask };

struct Sequences {
  PartialShape batch;
  int64_t length = kUnknownDim;
  int64_t width = kUnknownDim;
};

Sequences SequencesOf(const Value& value, const char* what, int64_t heads) {
  if (!value.shape().has_rank()) return {};
  const Shape& dims = value.shape().dims();
  if (dims.size() < 2)
    Fail("the %s have rank %d, expected [..., length, width]", what, dims.size());
  if (dims.back() != kUnknownDim && dims.back() % heads != 0) {
    Fail("the width of the %s, %d, does not split into %d heads", what, dims.back(), heads);
  }
  return {Shape(dims.begin(), dims.end() - 2), dims[dims.size() - 2], dims.back()};
}

Type AttendedType(ValueSpan inputs, const Attributes& attributes) {
  constexpr int64_t kMostHeads = 1 << 16;
  const DType dtype = CommonDType(inputs.first(kMask), Accept::kFloats);
  const auto heads = attributes.Get<int64_t>("heads");
  if (heads < 1 || heads > kMostHeads) Fail("heads is %d, expected 1 to %d", heads, kMostHeads);
  if (attributes.Find("scale") && !std::isfinite(attributes.Get<double>("scale"))) {
    Fail("the scale must be finite");
  }
  const Sequences q = SequencesOf(inputs[kQueries], "queries", heads);
  const Sequences k = SequencesOf(inputs[kKeys], "keys", heads);
  const Sequences v = SequencesOf(inputs[kValues], "values", heads);
  Unify(q.width, k.width, "the widths of the queries and the keys");
  const int64_t keys = Unify(k.length, v.length, "the numbers of keys and of values");
  // Libraries disagree on whether the first or the last of each would line up.
  if (attributes.Get<bool>("causal") && !Compatible(q.length, keys)) {
    Fail("causal attention needs as many queries as keys, not %d and %d; give a mask instead",
         q.length, keys);
  }
  const PartialShape batch = Unify(Unify(q.batch, k.batch, "the batches"), v.batch, "the batches");
  if (inputs.size() > kMask) {
    if (inputs[kMask].dtype() != DType::kBool) Fail("the mask must be bool");
    const PartialShape pairs = WithLastDim(WithLastDim(batch, q.length), keys);
    if (!Compatible(Broadcast(inputs[kMask].shape(), pairs), pairs)) {
      Fail("the mask must broadcast to %s, a key for each query", ToString(pairs));
    }
  }
  return {dtype, WithLastDim(WithLastDim(batch, q.length), v.width)};
}

Types InferAttention(const OpCall& call) {
  ExpectInputsBetween(call, kMask, kMask + 1);
  return {AttendedType(call.inputs, call.attributes)};
}

Types InferAttentionGrad(const OpCall& call) {
  ExpectInputsBetween(call, kMask + 1, kMask + 2);
  const ValueSpan inputs = call.inputs.subspan(1);
  const DType dtype = CommonDType(call.inputs.first(2), Accept::kFloats);
  Unify(call.inputs[0].shape(), AttendedType(inputs, call.attributes).shape, "the outputs");
  return {{dtype, inputs[kQueries].shape()},
          {dtype, inputs[kKeys].shape()},
          {dtype, inputs[kValues].shape()}};
}

// Requires inputs for which the output has elements.
template <typename T>
class AttentionHeads {
 public:
  AttentionHeads(ValueSpan inputs, const Attributes& attributes)
      : q_(Elements<T>(inputs[kQueries])),
        k_(Elements<T>(inputs[kKeys])),
        v_(Elements<T>(inputs[kValues])),
        batch_(inputs[kQueries].shape().dims().begin(), inputs[kQueries].shape().dims().end() - 2),
        heads_(attributes.Get<int64_t>("heads")),
        queries_(inputs[kQueries].shape()[-2]),
        keys_(inputs[kKeys].shape()[-2]),
        width_(inputs[kKeys].shape()[-1]),
        value_width_(inputs[kValues].shape()[-1]),
        depth_(width_ / heads_),
        value_depth_(value_width_ / heads_),
        causal_(attributes.Get<bool>("causal")),
        scale_(attributes.Find("scale") ? attributes.Get<double>("scale")
                                        : 1 / std::sqrt(static_cast<double>(depth_))) {
    CheckMatrixSide(std::max({keys_, width_, value_width_}));
    if (inputs.size() <= kMask) return;
    mask_ = Elements<bool>(inputs[kMask]);
    mask_strides_ = BroadcastStrides(inputs[kMask].shape().dims(), batch_.size() + 2);
  }

  void Attend(T* y) const {
    ForEachBlock(1, [&](const Block& b, T* weights) {
      Weigh(b, weights);
      MultiplyHere({.m = b.rows,
                    .k = b.keys,
                    .n = value_depth_,
                    .b_stride = value_width_,
                    .out_stride = value_width_},
                   weights, v_ + b.values_at, y + b.output_at);
    });
  }

  void GoBack(const T* dy, T* dq, T* dk, T* dv) const {
    ForEachBlock(2, [&](const Block& b, T* weights) {
      T* dscores = weights + b.rows * b.keys;
      Weigh(b, weights);
      MultiplyHere(Pairs(b, value_depth_, value_width_, 1), dy + b.output_at, v_ + b.values_at,
                   dscores);
      for (int64_t i = 0; i < b.rows * b.keys; i += b.keys) {
        math_.softmax_grad(dscores + i, weights + i, dscores + i, b.keys);
      }
      MultiplyHere({.m = b.rows,
                    .k = b.keys,
                    .n = depth_,
                    .scale = scale_,
                    .b_stride = width_,
                    .out_stride = width_},
                   dscores, k_ + b.keys_at, dq + b.queries_at);
      MultiplyHere(ToKeys(b, depth_, width_, scale_), dscores, q_ + b.queries_at, dk + b.keys_at);
      MultiplyHere(ToKeys(b, value_depth_, value_width_, 1), weights, dy + b.output_at,
                   dv + b.values_at);
    });
  }

 private:
  static constexpr int64_t kBlockRows = 32;

  // Some consecutive queries of one head of one sequence.
  struct Block {
    int64_t sequence;
    int64_t first;
    int64_t rows;
    int64_t keys;  // How many of the first keys any of them may see.
    // Where this head's columns begin, in its first row of each tensor.
    int64_t queries_at, keys_at, values_at, output_at;
  };

  // Calls `body(block, room)`, with room for so many matrices of a query by a key. A head's blocks
  // come on one thread, from the last, which sees every key.
  template <typename Body>
  void ForEachBlock(int64_t matrices, Body body) const {
    const int64_t cost = ProductCost(queries_, keys_, depth_ + value_depth_);
    ParallelFor(NumElements(batch_) * heads_, cost * matrices, [&](int64_t begin, int64_t end) {
      Tensor room =
          Tensor::Uninitialized(DTypeOf<T>(), {matrices, std::min(queries_, kBlockRows), keys_});
      for (int64_t i = begin; i < end; ++i) {
        const int64_t sequence = i / heads_;
        const int64_t head = i % heads_;
        for (int64_t first = (queries_ - 1) / kBlockRows * kBlockRows; first >= 0;
             first -= kBlockRows) {
          const int64_t rows = std::min(kBlockRows, queries_ - first);
          body(Block{.sequence = sequence,
                     .first = first,
                     .rows = rows,
                     .keys = causal_ ? first + rows : keys_,
                     .queries_at = (sequence * queries_ + first) * width_ + head * depth_,
                     .keys_at = sequence * keys_ * width_ + head * depth_,
                     .values_at = sequence * keys_ * value_width_ + head * value_depth_,
                     .output_at =
                         (sequence * queries_ + first) * value_width_ + head * value_depth_},
               Elements<T>(room));
        }
      }
    });
  }

  // The dot product of each of the block's rows with each of its keys' rows.
  static Product Pairs(const Block& b, int64_t depth, int64_t stride, double scale) {
    return {.m = b.rows,
            .k = depth,
            .n = b.keys,
            .transpose_b = true,
            .scale = scale,
            .a_stride = stride,
            .b_stride = stride};
  }

  // What the block's rows add to each of its keys' rows.
  Product ToKeys(const Block& b, int64_t depth, int64_t stride, double scale) const {
    return {.m = b.keys,
            .k = b.rows,
            .n = depth,
            .transpose_a = true,
            .accumulate = b.first + b.rows < queries_,
            .scale = scale,
            .b_stride = stride,
            .out_stride = stride};
  }

  const bool* MaskRow(int64_t sequence, int64_t query) const {
    int64_t offset = query * mask_strides_[batch_.size()];
    for (size_t axis = batch_.size(); axis-- > 0; sequence /= batch_[axis]) {
      offset += sequence % batch_[axis] * mask_strides_[axis];
    }
    return mask_ + offset;
  }

  void Weigh(const Block& b, T* weights) const {
    constexpr T kHidden = -std::numeric_limits<T>::infinity();
    MultiplyHere(Pairs(b, depth_, width_, scale_), q_ + b.queries_at, k_ + b.keys_at, weights);
    bool sees_any[kBlockRows];
    for (int64_t i = 0; i < b.rows; ++i) {
      T* row = weights + i * b.keys;
      int64_t seen = causal_ ? b.first + i + 1 : b.keys;
      std::fill(row + seen, row + b.keys, kHidden);
      if (mask_ != nullptr) {
        const bool* allowed = MaskRow(b.sequence, b.first + i);
        const int64_t step = mask_strides_.back();
        for (int64_t j = 0, end = seen; j < end; ++j) {
          row[j] = allowed[j * step] ? row[j] : kHidden;
          seen -= !allowed[j * step];
        }
      }
      sees_any[i] = seen > 0;
    }
    // A loop apart, since a vector is slow to load from elements that have just been stored.
    for (int64_t i = 0; i < b.rows; ++i) {
      T* row = weights + i * b.keys;
      if (sees_any[i]) {
        math_.softmax(row, row, b.keys);
      } else {
        std::fill_n(row, b.keys, 0);
      }
    }
  }

  const VectorMath<T>& math_ = Vectorized<T>();
  const T *const q_, *const k_, *const v_;
  const Shape batch_;
  const int64_t heads_, queries_, keys_;
  const int64_t width_, value_width_;  // Of all the heads.
  const int64_t depth_, value_depth_;  // Of one.
  const bool causal_;
  const double scale_;
  const bool* mask_ = nullptr;
  Strides mask_strides_;
};

void AttentionKernel(const OpCall& call, Outputs out) {
  if (out[0].size() == 0) return;
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    AttentionHeads<T>(call.inputs, call.attributes).Attend(Elements<T>(out[0]));
  });
}

void AttentionGradKernel(const OpCall& call, Outputs out) {
  if (call.inputs[0].tensor().size() == 0) {
    for (Tensor& gradient : out) gradient = Tensor::Zeros(gradient.dtype(), gradient.shape());
    return;
  }
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    AttentionHeads<T>(call.inputs.subspan(1), call.attributes)
        .GoBack(Elements<T>(call.inputs[0]), Elements<T>(out[kQueries]), Elements<T>(out[kKeys]),
                Elements<T>(out[kValues]));
  });
}

// Which keys each query may see, or absent for all.
Value VisibleKeys(ValueSpan inputs, bool causal) {
  Value mask = inputs.size() > kMask ? inputs[kMask] : Value();
  if (!causal) return mask;
  const Value earlier =
      Positions(inputs[kKeys], -2) <= Reshape(Positions(inputs[kQueries], -2), {-1, 1});
  return mask.is_absent() ? earlier : Select(earlier, mask, earlier);
}

Values AttentionGradFormula(ValueSpan all, const Attributes& attributes) {
  const ValueSpan inputs = all.subspan(1);
  const DType dtype = all[0].dtype();
  const auto heads = attributes.Get<int64_t>("heads");
  const Values dy = Split(all[0], -1, heads);
  const Values q = Split(inputs[kQueries], -1, heads);
  const Values k = Split(inputs[kKeys], -1, heads);
  const Values v = Split(inputs[kValues], -1, heads);
  const Value scale = attributes.Find("scale") ? ScalarLike(q[0], attributes.Get<double>("scale"))
                                               : 1 / Sqrt(Cast(Dimension(q[0], -1), dtype));
  const Value visible = VisibleKeys(inputs, attributes.Get<bool>("causal"));
  // Finite, so that a query that sees no key gets zeros and not NaN.
  const Value hidden = ScalarLike(q[0], dtype == DType::kFloat32 ? -3e38 : -1e308);
  Values dq, dk, dv;
  for (int64_t h = 0; h < heads; ++h) {
    const Value scores = BatchMatMul(q[h], k[h], {.b = true}) * scale;
    const Value weights = visible.is_absent()
                              ? Softmax(scores)
                              : Softmax(Select(visible, scores, hidden)) * Cast(visible, dtype);
    const Value dscores =
        Apply("SoftmaxGrad", {BatchMatMul(dy[h], v[h], {.b = true}), weights}) * scale;
    dq.push_back(BatchMatMul(dscores, k[h]));
    dk.push_back(BatchMatMul(dscores, q[h], {.a = true}));
    dv.push_back(BatchMatMul(weights, dy[h], {.a = true}));
  }
  return {Concat(dq, -1), Concat(dk, -1), Concat(dv, -1)};
}

Values AttentionGradient(const Backward& b) {
  Values inputs = {b.dy()};
  for (size_t i = 0; i < b.num_inputs(); ++i) inputs.push_back(b.x(i));
  return ApplyForAll("AttentionGrad", inputs, b.attributes);
}

}  // namespace

OpList AttentionOps() {
  const std::vector<AttributeDefinition> attributes = {
      {"heads", AttentionOptions().heads}, {"causal", AttentionOptions().causal}, {"scale"}};
  return {{.name = "Attention",
           .attributes = attributes,
           .infer = InferAttention,
           .kernel = AttentionKernel,
           .gradient = Rule(kKeepInputs, AttentionGradient)},
          {.name = "AttentionGrad",
           .attributes = attributes,
           .infer = InferAttentionGrad,
           .kernel = AttentionGradKernel,
           .gradient = AsUnfused<AttentionGradFormula>()}};
}

Value Attention(const Value& queries, const Value& keys, const Value& values,
                const AttentionOptions& options) {
  Values inputs = {queries, keys, values};
  if (!options.mask.is_absent()) inputs.push_back(options.mask);
  Attributes attributes = {{"heads", options.heads}, {"causal", options.causal}};
  if (options.scale) attributes.Set("scale", *options.scale);
  return Apply("Attention", inputs, attributes);
}

}  // namespace gradpool::autodiff
