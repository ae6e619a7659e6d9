#include "gradpool/autodiff/layers.h"

#include <cmath>
#include <random>
#include <vector>

#include "autodiff/fail.h"
#include "autodiff/in_layer.h"
#include "base/scramble.h"
#include "base/text/text.h"

namespace gradpool::autodiff {
namespace {

// Uniform in [-limit, limit). It avoids the standard distributions, whose numbers differ between
// libraries, and mixes the name into the seed so that layers of one shape differ.
Tensor UniformWeights(const std::string& name, uint64_t seed, const Shape& shape, double limit) {
  InLayer(name, [&] { OrThrow(ByteSize(DType::kFloat32, shape)); });
  std::vector<uint32_t> words = {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)};
  for (const unsigned char c : name) words.push_back(c);
  std::seed_seq sequence(words.begin(), words.end());
  std::mt19937 random(sequence);
  Tensor tensor = Tensor::Uninitialized(DType::kFloat32, shape);
  for (float& value : tensor.mutable_values<float>()) {
    value = static_cast<float>(limit * (static_cast<double>(random()) * 0x1p-31 - 1));
  }
  return tensor;
}

// Glorot's initialisation, for a kernel whose last two axes are its inputs and its outputs.
NamedTensors KernelAndBias(const std::string& name, uint64_t seed, const Shape& shape) {
  const int64_t outputs = shape.back();
  double fans = static_cast<double>(shape[shape.size() - 2]) + static_cast<double>(outputs);
  for (size_t i = 0; i + 2 < shape.size(); ++i) fans *= static_cast<double>(shape[i]);
  return {{name + "/kernel", UniformWeights(name, seed, shape, std::sqrt(6 / fans))},
          {name + "/bias", Tensor::Zeros(DType::kFloat32, {outputs})}};
}

// Each gives the reset gate's, the update gate's and the candidate's terms side by side.
Dense InputGates(const GruCell& cell) {
  return {cell.name + "/input", cell.inputs, 3 * cell.units};
}
Dense StateGates(const GruCell& cell) { return {cell.name + "/state", cell.units, 3 * cell.units}; }

}  // namespace

NamedTensors Dense::Initialize(uint64_t seed) const {
  NamedTensors weights = KernelAndBias(name, seed, {inputs, outputs});
  if (!bias) weights.erase(name + "/bias");
  return weights;
}

Value Dense::operator()(const Weights& weights, const Value& x) const {
  return InLayer(name, [&] {
    const Value& kernel = weights[name + "/kernel"];
    return bias ? Linear(x, kernel, weights[name + "/bias"]) : Linear(x, kernel);
  });
}

NamedTensors Convolution::Initialize(uint64_t seed) const {
  return KernelAndBias(name, seed, {window[0], window[1], inputs, outputs});
}

Value Convolution::operator()(const Weights& weights, const Value& x) const {
  return InLayer(name, [&] {
    return Conv2D(x, weights[name + "/kernel"], strides, padding) + weights[name + "/bias"];
  });
}

NamedTensors Embedding::Initialize(uint64_t seed) const {
  constexpr double kLimit = 0.05;
  return {{name, UniformWeights(name, seed, {rows, dim}, kLimit)}};
}

Value Embedding::operator()(const Weights& weights, const Value& ids) const {
  return InLayer(name, [&] { return Gather(weights[name], ids); });
}

NamedTensors GruCell::Initialize(uint64_t seed) const {
  return InitialWeights(seed, InputGates(*this), StateGates(*this));
}

Value GruCell::operator()(const Weights& weights, const Value& x, const Value& state) const {
  const Values from_input = Split(InputGates(*this)(weights, x), /*axis=*/1, /*num_split=*/3);
  const Values from_state = Split(StateGates(*this)(weights, state), /*axis=*/1, /*num_split=*/3);
  const Value reset = Sigmoid(from_input[0] + from_state[0]);
  const Value update = Sigmoid(from_input[1] + from_state[1]);
  const Value candidate = Tanh(from_input[2] + reset * from_state[2]);
  return candidate + update * (state - candidate);
}

void MergeWeights(NamedTensors& weights, NamedTensors more) {
  for (const auto& [name, tensor] : more) {
    if (weights.contains(name)) Fail("two layers have a weight named %s", Quote(name));
  }
  weights.merge(more);
}

uint64_t SeedWithin(const std::string& name, uint64_t seed) {
  for (const unsigned char c : name) seed = Scramble(Scramble(seed) + c);
  return seed;
}

NamedTensors Prefixed(const std::string& name, const NamedTensors& weights) {
  const std::string prefix = name + "/";
  NamedTensors prefixed;
  for (const auto& [inner, tensor] : weights) prefixed.emplace(prefix + inner, tensor);
  return prefixed;
}

void FailInLayer(const std::string& name, const Error& error) {
  throw Error(WithContext(error.status(), "layer " + Quote(name)));
}

}  // namespace gradpool::autodiff
