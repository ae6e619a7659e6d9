// The layers of a transformer. They work as those of layers.h do, on values [..., length, width].
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "gradpool/autodiff/layers.h"
#include "gradpool/autodiff/random.h"

namespace gradpool::autodiff {

// With "NAME/scale" and "NAME/offset".
struct LayerNormalization {
  std::string name;
  int64_t width;
  double epsilon = kNormEpsilon;

  NamedTensors Initialize(uint64_t seed) const;
  Value operator()(const Weights& weights, const Value& x) const;
};

// With "NAME/scale".
struct RmsNormalization {
  std::string name;
  int64_t width;
  double epsilon = kNormEpsilon;

  NamedTensors Initialize(uint64_t seed) const;
  Value operator()(const Weights& weights, const Value& x) const;
};

// Adds row i of the table "NAME" to position i of each sequence, which is at most `length` long.
struct PositionEmbedding {
  std::string name;
  int64_t length;
  int64_t width;

  NamedTensors Initialize(uint64_t seed) const;
  Value operator()(const Weights& weights, const Value& x) const;
};

// With the dense layers "NAME/query", "NAME/key", "NAME/value" and "NAME/output". The keys have no
// bias, since the softmax would cancel it.
struct MultiHeadAttention {
  std::string name;
  int64_t width;
  int64_t heads;
  bool causal = false;

  NamedTensors Initialize(uint64_t seed) const;
  // x attends to `memory`, which for self-attention is x. The mask is that of AttentionOptions.
  Value operator()(const Weights& weights, const Value& x, const Value& memory,
                   const Value& mask = {}) const;
};

// The dense layers "NAME/up" and "NAME/down", with Gelu between them.
struct FeedForward {
  std::string name;
  int64_t width;
  int64_t hidden;

  NamedTensors Initialize(uint64_t seed) const;
  Value operator()(const Weights& weights, const Value& x) const;
};

// Self-attention and then a feed-forward layer. Each reads a layer norm of x, and adds its result
// to x after dropout. Its parts are "attention_norm", "attention", "feed_forward_norm" and
// "feed_forward". It has no name of its own, so put it in a Stack or a Nested.
struct TransformerBlock {
  int64_t width;
  int64_t heads;
  bool causal = false;
  double dropout = 0;
  std::optional<int64_t> hidden = {};  // By default four times the width.

  NamedTensors Initialize(uint64_t seed) const;
  // To evaluate, with no dropout, pass null for `random`.
  Value operator()(const Weights& weights, Value x, Random* random, const Value& mask = {}) const;
};

}  // namespace gradpool::autodiff
