// gradpool's side of bench/autodiff.py, which starts this program and takes turns with it.
//
// It reads lines of "WORKLOAD THREADS REPEATS", and answers each with the mean seconds of one
// forward and backward pass and a checksum of the gradients. With no repeats it only prepares the
// workload. The workloads are described in bench/autodiff_workloads.py.
#include "gradpool/autodiff.h"

#include <chrono>
#include <functional>
#include <iostream>
#include <map>
#include <optional>
#include <string>

namespace {

namespace ad = gradpool::autodiff;
using ad::Value;
using ad::Weights;
using gradpool::NamedTensors;
using gradpool::Shape;
using gradpool::Tensor;

constexpr int64_t kBytes = 256;
constexpr int64_t kTokens = 1024;
constexpr int64_t kHeadWidth = 32;

struct Workload {
  NamedTensors weights;
  std::function<Value(const Weights&)> output;
  std::optional<Tensor> upstream = {};  // The output's gradient, made by the first pass.
};

// Numbers that look random, and that the script can make too.
Tensor Pattern(const Shape& shape, double scale) {
  Tensor tensor = Tensor::Uninitialized(gradpool::DType::kFloat32, shape);
  int64_t i = 0;
  for (float& value : tensor.mutable_values<float>()) {
    value = static_cast<float>(scale * (static_cast<double>(i * i % 10007) / 5003 - 1));
    ++i;
  }
  return tensor;
}

Tensor Labels(const Shape& shape, int64_t classes, int64_t first = 0) {
  Tensor tensor = Tensor::Uninitialized(gradpool::DType::kInt64, shape);
  int64_t i = first;
  for (int64_t& value : tensor.mutable_values<int64_t>()) value = i++ * 7 % classes;
  return tensor;
}

NamedTensors Patterned(NamedTensors weights) {
  for (auto& [name, tensor] : weights) {
    tensor = Pattern(tensor.shape(), name.ends_with("/scale") ? 1 : 0.1);
  }
  return weights;
}

Workload Mlp() {
  const ad::Dense a{"a", 784, 256}, b{"b", 256, 128}, c{"c", 128, 100}, d{"d", 100, 10};
  return {Patterned(ad::InitialWeights(0, a, b, c, d)),
          [=, x = Pattern({128, 784}, 1), labels = Labels({128}, 10)](const Weights& w) {
            const Value logits = d(w, Relu(c(w, Relu(b(w, Relu(a(w, x)))))));
            return Mean(SparseSoftmaxCrossEntropyWithLogits(logits, labels));
          }};
}

Workload Chain() {
  return {{{"x", Pattern({4}, 1)}},
          [scale = Value(Tensor::Full(gradpool::DType::kFloat32, {4}, 1.001))](const Weights& w) {
            Value y = w["x"];
            for (int i = 0; i < 500; ++i) y = Tanh(y * scale);
            return Sum(y);
          }};
}

Workload Transformer(int64_t depth, int64_t width, int64_t length) {
  const ad::Embedding bytes{"bytes", kBytes, width};
  const ad::PositionEmbedding positions{"positions", length, width};
  const ad::Stack blocks{"blocks", depth, ad::TransformerBlock{width, width / kHeadWidth, true}};
  const ad::LayerNormalization norm{"norm", width};
  const ad::Dense output{"output", width, kBytes};
  const Tensor ids = Labels({kTokens / length, length}, kBytes);
  const Tensor labels = Labels({kTokens}, kBytes, 1);
  return {Patterned(ad::InitialWeights(0, bytes, positions, blocks, norm, output)),
          [=](const Weights& w) {
            const Value logits =
                output(w, norm(w, blocks(w, positions(w, bytes(w, ids)), nullptr)));
            return Mean(SparseSoftmaxCrossEntropyWithLogits(Reshape(logits, {-1, kBytes}), labels));
          }};
}

// Its inputs are "0", "1" and so on.
Workload OneOp(const std::vector<Shape>& shapes, std::function<Value(const Weights&)> op) {
  Workload workload{.output = std::move(op)};
  for (const Shape& shape : shapes) {
    workload.weights.emplace(std::to_string(workload.weights.size()), Pattern(shape, 1));
  }
  return workload;
}

std::map<std::string, std::function<Workload()>> Workloads() {
  using W = const Weights&;
  static ad::Random random(1);
  std::map<std::string, std::function<Workload()>> all = {{"mlp", Mlp}, {"chain", Chain}};
  const auto add_size = [&](const std::string& size, int64_t depth, int64_t width, int64_t length) {
    all[size] = [=] { return Transformer(depth, width, length); };
    const auto add = [&](const char* name, const std::vector<Shape>& shapes, const auto& op) {
      all[size + "/" + name] = [=] { return OneOp(shapes, op); };
    };
    const int64_t batch = kTokens / length, heads = width / kHeadWidth;
    const Shape x = {batch, length, width}, wide = {batch, length, 4 * width};
    const Tensor labels = Labels({kTokens}, kBytes);
    add("Linear", {x, {width, 4 * width}, {4 * width}},
        [](W w) { return Linear(w["0"], w["1"], w["2"]); });
    add("Attention", {x, x, x},
        [=](W w) { return Attention(w["0"], w["1"], w["2"], {.heads = heads, .causal = true}); });
    add("LayerNorm", {x, {width}, {width}}, [](W w) { return LayerNorm(w["0"], w["1"], w["2"]); });
    add("RmsNorm", {x, {width}}, [](W w) { return RmsNorm(w["0"], w["1"]); });
    add("Gelu", {wide}, [](W w) { return Gelu(w["0"]); });
    add("Softmax", {{batch, heads, length, length}}, [](W w) { return Softmax(w["0"]); });
    add("CrossEntropy", {{kTokens, kBytes}},
        [=](W w) { return SparseSoftmaxCrossEntropyWithLogits(w["0"], labels); });
    add("Dropout", {x}, [](W w) { return Dropout(w["0"], 0.1, random); });
    add("Add", {x, x}, [](W w) { return w["0"] + w["1"]; });
    add("AddPositions", {x, {length, width}}, [](W w) { return w["0"] + w["1"]; });
    add("Relu", {wide}, [](W w) { return Relu(w["0"]); });
    add("Tanh", {x}, [](W w) { return Tanh(w["0"]); });
    add("Mul", {x, x}, [](W w) { return w["0"] * w["1"]; });
    add("Erf", {x}, [](W w) { return Erf(w["0"]); });
    add("Pow", {x}, [](W w) { return Pow(Abs(w["0"]), 1.5); });
    add("Log", {x}, [](W w) { return Log(Abs(w["0"]) + 1); });
    add("Sigmoid", {wide}, [](W w) { return Sigmoid(w["0"]); });
    add("LogSoftmax", {{kTokens, kBytes}}, [](W w) { return LogSoftmax(w["0"]); });
    add("Mean", {x}, [](W w) { return Mean(w["0"], -1); });
    const Shape by_head = {batch, heads, length, kHeadWidth};
    add("Transpose", {by_head}, [](W w) { return Transpose(w["0"], {0, 2, 1, 3}); });
    add("BatchMatMul", {by_head, by_head},
        [](W w) { return BatchMatMul(w["0"], w["1"], {.b = true}); });
    add("Gather", {{kBytes, width}}, [=](W w) { return Gather(w["0"], labels); });
  };
  add_size("small", 2, 128, 64);
  add_size("large", 6, 256, 128);
  return all;
}

// The gradients are dense, as PyTorch's are.
ad::Values Pass(Workload& workload) {
  ad::EagerContext context;
  ad::Tape tape(context);
  const Weights weights(context, workload.weights);
  ad::Values sources;
  for (const auto& [name, value] : weights.values()) tape.Watch(sources.emplace_back(value));
  const Value output = workload.output(weights);
  if (!workload.upstream) workload.upstream = Pattern(output.shape(), 1);
  ad::Values gradients = tape.Gradients(context, {output}, sources, {*workload.upstream});
  for (Value& gradient : gradients) gradient = ToDense(gradient);
  return gradients;
}

}  // namespace

int main() {
  const auto makers = Workloads();
  std::map<std::string, Workload> workloads;
  std::string name;
  int threads = 0;
  int repeats = 0;
  while (std::cin >> name >> threads >> repeats) {
    ad::OrThrow(ad::SetThreads(threads));
    if (!workloads.contains(name)) workloads[name] = makers.at(name)();
    Workload& workload = workloads[name];
    ad::Values gradients;
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) {
      gradients.clear();
      gradients = Pass(workload);
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    double checksum = 0;
    for (const Value& gradient : gradients) checksum += Sum(Abs(gradient)).item();
    std::cout << elapsed.count() / std::max(repeats, 1) << ' ' << checksum << '\n' << std::flush;
  }
}
