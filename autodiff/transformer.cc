#include "gradpool/autodiff/transformer.h"

#include "autodiff/fail.h"
#include "autodiff/in_layer.h"

namespace gradpool::autodiff {
namespace {

Tensor OneForEachColumn(const std::string& layer, int64_t width, double value) {
  InLayer(layer, [&] { OrThrow(ByteSize(DType::kFloat32, {width})); });
  return Tensor::Full(DType::kFloat32, {width}, value);
}

struct AttentionParts {
  explicit AttentionParts(const MultiHeadAttention& layer)
      : query{layer.name + "/query", layer.width, layer.width},
        key{layer.name + "/key", layer.width, layer.width, /*bias=*/false},
        value{layer.name + "/value", layer.width, layer.width},
        output{layer.name + "/output", layer.width, layer.width} {}

  Dense query, key, value, output;
};

struct FeedForwardParts {
  explicit FeedForwardParts(const FeedForward& layer)
      : up{layer.name + "/up", layer.width, layer.hidden},
        down{layer.name + "/down", layer.hidden, layer.width} {}

  Dense up, down;
};

struct BlockParts {
  explicit BlockParts(const TransformerBlock& block)
      : attention_norm{"attention_norm", block.width},
        attention{"attention", block.width, block.heads, block.causal},
        feed_forward_norm{"feed_forward_norm", block.width},
        feed_forward{"feed_forward", block.width, block.hidden.value_or(4 * block.width)} {}

  LayerNormalization attention_norm;
  MultiHeadAttention attention;
  LayerNormalization feed_forward_norm;
  FeedForward feed_forward;
};

}  // namespace

NamedTensors LayerNormalization::Initialize(uint64_t /*seed*/) const {
  return {{name + "/scale", OneForEachColumn(name, width, 1)},
          {name + "/offset", OneForEachColumn(name, width, 0)}};
}

Value LayerNormalization::operator()(const Weights& weights, const Value& x) const {
  return InLayer(name, [&] {
    return LayerNorm(x, weights[name + "/scale"], weights[name + "/offset"], epsilon);
  });
}

NamedTensors RmsNormalization::Initialize(uint64_t /*seed*/) const {
  return {{name + "/scale", OneForEachColumn(name, width, 1)}};
}

Value RmsNormalization::operator()(const Weights& weights, const Value& x) const {
  return InLayer(name, [&] { return RmsNorm(x, weights[name + "/scale"], epsilon); });
}

NamedTensors PositionEmbedding::Initialize(uint64_t seed) const {
  return Embedding{name, length, width}.Initialize(seed);
}

Value PositionEmbedding::operator()(const Weights& weights, const Value& x) const {
  return InLayer(name, [&] { return x + Gather(weights[name], Positions(x, -2)); });
}

NamedTensors MultiHeadAttention::Initialize(uint64_t seed) const {
  InLayer(name, [&] {
    if (heads < 1 || width % heads != 0) Fail("%d does not split into %d heads", width, heads);
  });
  const AttentionParts parts(*this);
  return InitialWeights(seed, parts.query, parts.key, parts.value, parts.output);
}

Value MultiHeadAttention::operator()(const Weights& weights, const Value& x, const Value& memory,
                                     const Value& mask) const {
  const AttentionParts parts(*this);
  const Value queries = parts.query(weights, x);
  const Value keys = parts.key(weights, memory);
  const Value values = parts.value(weights, memory);
  const AttentionOptions options{.heads = heads, .causal = causal, .mask = mask};
  return parts.output(weights,
                      InLayer(name, [&] { return Attention(queries, keys, values, options); }));
}

NamedTensors FeedForward::Initialize(uint64_t seed) const {
  const FeedForwardParts parts(*this);
  return InitialWeights(seed, parts.up, parts.down);
}

Value FeedForward::operator()(const Weights& weights, const Value& x) const {
  const FeedForwardParts parts(*this);
  return parts.down(weights, Gelu(parts.up(weights, x)));
}

NamedTensors TransformerBlock::Initialize(uint64_t seed) const {
  const BlockParts parts(*this);
  return InitialWeights(seed, parts.attention_norm, parts.attention, parts.feed_forward_norm,
                        parts.feed_forward);
}

Value TransformerBlock::operator()(const Weights& weights, Value x, Random* random,
                                   const Value& mask) const {
  const BlockParts parts(*this);
  const auto drop = [&](const Value& y) {
    return random == nullptr || dropout == 0 ? y : Dropout(y, dropout, *random);
  };
  const Value normalized = parts.attention_norm(weights, x);
  x += drop(parts.attention(weights, normalized, normalized, mask));
  return x + drop(parts.feed_forward(weights, parts.feed_forward_norm(weights, x)));
}

}  // namespace gradpool::autodiff
