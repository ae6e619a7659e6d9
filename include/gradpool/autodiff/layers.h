// Layers, and ways to nest and list them. A layer holds no weights, since those live on the server:
// it makes their first values, in float32 and under its own name, and finds them again in the
// Weights that it is given.
//
//   const Dense hidden{"hidden", 784, 256}, output{"output", 256, 10};
//   NamedTensors initial = InitialWeights(/*seed=*/1, hidden, output);
//   Value logits = output(w, Relu(hidden(w, images)));
#pragma once

#include <cstdint>
#include <ranges>
#include <string>
#include <utility>

#include "gradpool/autodiff/error.h"
#include "gradpool/autodiff/ops.h"
#include "gradpool/autodiff/training.h"
#include "gradpool/autodiff/value.h"
#include "gradpool/tensor.h"

namespace gradpool::autodiff {

// From [..., inputs] to [..., outputs], with "NAME/kernel" and "NAME/bias".
struct Dense {
  std::string name;
  int64_t inputs;
  int64_t outputs;
  bool bias = true;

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
// Each is a layer, which is anything with an Initialize as above, or a list of layers, such as a
// vector.
template <typename... Layers>
NamedTensors InitialWeights(uint64_t seed, const Layers&... layers) {
  NamedTensors weights;
  [[maybe_unused]] const auto add = [&]<typename Layer>(const Layer& layer) {
    if constexpr (requires { layer.Initialize(seed); }) {
      MergeWeights(weights, layer.Initialize(seed));
    } else {
      static_assert(std::ranges::range<Layer>, "a layer needs Initialize(uint64_t seed) const");
      for (const auto& item : layer) MergeWeights(weights, InitialWeights(seed, item));
    }
  };
  (add(layers), ...);
  return weights;
}

// For the library's own use.
uint64_t SeedWithin(const std::string& name, uint64_t seed);
NamedTensors Prefixed(const std::string& name, const NamedTensors& weights);
[[noreturn]] void FailInLayer(const std::string& name, const Error& error);

// Any layer, with "NAME/" before the names of its weights. So one type can be used twice, whatever
// it calls its parts, and each use starts from other values.
template <typename Layer>
struct Nested {
  std::string name;
  Layer layer;

  NamedTensors Initialize(uint64_t seed) const {
    return Prefixed(name, InitialWeights(SeedWithin(name, seed), layer));
  }

  template <typename... Arguments>
  auto operator()(const Weights& weights, Arguments&&... arguments) const {
    try {
      return layer(weights.Within(name), std::forward<Arguments>(arguments)...);
    } catch (const Error& error) {
      FailInLayer(name, error);
    }
  }
};

// `count` of a layer, nested as "NAME/0", "NAME/1" and so on. Each takes the output of the one
// before, and any further arguments.
template <typename Layer>
struct Stack {
  std::string name;
  int64_t count;
  Layer layer;

  Nested<Layer> operator[](int64_t index) const {
    return {name + "/" + std::to_string(index), layer};
  }

  NamedTensors Initialize(uint64_t seed) const {
    NamedTensors weights;
    for (int64_t i = 0; i < count; ++i) MergeWeights(weights, (*this)[i].Initialize(seed));
    return weights;
  }

  template <typename... Arguments>
  Value operator()(const Weights& weights, Value x, Arguments&&... arguments) const {
    for (int64_t i = 0; i < count; ++i) x = (*this)[i](weights, x, arguments...);
    return x;
  }
};

template <typename Layer>
Nested(std::string, Layer) -> Nested<Layer>;
template <typename Layer>
Stack(std::string, int64_t, Layer) -> Stack<Layer>;

}  // namespace gradpool::autodiff
