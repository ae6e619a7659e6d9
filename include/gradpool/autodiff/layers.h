// A few layers. A layer holds no weights, since those live on the server: it makes their first
// values, in float32 and under its own name, and finds them again in the Weights that it is given.
//
//   const Dense hidden{"hidden", 784, 256}, output{"output", 256, 10};
//   NamedTensors initial = InitialWeights(/*seed=*/1, hidden, output);
//   Value logits = output(w, Relu(hidden(w, images)));
#pragma once

#include <cstdint>
#include <string>

#include "gradpool/autodiff/ops.h"
#include "gradpool/autodiff/training.h"
#include "gradpool/autodiff/value.h"
#include "gradpool/tensor.h"

namespace gradpool::autodiff {

// From [n, inputs] to [n, outputs], with "NAME/kernel" and "NAME/bias".
struct Dense {
  std::string name;
  int64_t inputs;
  int64_t outputs;

  NamedTensors Initialize(uint64_t seed) const;
  Value operator()(const Weights& weights, const Value& x) const;
};

// From [n, height, width, inputs] to `outputs` channels, with "NAME/kernel" and "NAME/bias".
struct Convolution {
  std::string name;
  int64_t inputs;
  int64_t outputs;
  HeightWidth window = {3, 3};
  HeightWidth strides = {1, 1};
  Padding padding = Padding::kSame;

  NamedTensors Initialize(uint64_t seed) const;
  Value operator()(const Weights& weights, const Value& x) const;
};

// From ids to their rows of the table "NAME", whose gradient is sparse.
struct Embedding {
  std::string name;
  int64_t rows;
  int64_t dim;

  NamedTensors Initialize(uint64_t seed) const;
  Value operator()(const Weights& weights, const Value& ids) const;
};

// One step of a gated recurrent unit: from x [n, inputs] and a state [n, units], the next state.
// Its weights are those of the dense layers "NAME/input" and "NAME/state".
struct GruCell {
  std::string name;
  int64_t inputs;
  int64_t units;

  NamedTensors Initialize(uint64_t seed) const;
  Value operator()(const Weights& weights, const Value& x, const Value& state) const;
};

// Adds `more` to `weights`. Throws if they share a name.
void MergeWeights(NamedTensors& weights, NamedTensors more);

// The first weights of all `layers`. They depend only on the seed and on each layer's settings.
template <typename... Layers>
NamedTensors InitialWeights(uint64_t seed, const Layers&... layers) {
  NamedTensors weights;
  (MergeWeights(weights, layers.Initialize(seed)), ...);
  return weights;
}

}  // namespace gradpool::autodiff
