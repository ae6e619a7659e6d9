// gradpool's side of bench/autodiff.py, which starts this program and takes turns with it.
//
// It reads lines of "WORKLOAD REPEATS", and answers each with the mean seconds of one forward and
// backward pass and a checksum of the gradients. The workloads are described in the script.
#include "gradpool/autodiff.h"

#include <chrono>
#include <functional>
#include <iostream>
#include <map>
#include <string>

namespace {

namespace ad = gradpool::autodiff;
using ad::Value;
using gradpool::NamedTensors;
using gradpool::Tensor;

constexpr int64_t kBatch = 128;
constexpr int64_t kClasses = 10;
constexpr int kChainLinks = 500;

struct Workload {
  NamedTensors weights;
  std::function<Value(const ad::Weights&)> loss;
};

// Numbers that look random, and that the script can make too.
Tensor Pattern(const gradpool::Shape& shape, double scale) {
  Tensor tensor = Tensor::Uninitialized(gradpool::DType::kFloat32, shape);
  int64_t i = 0;
  for (float& value : tensor.mutable_values<float>()) {
    value = static_cast<float>(scale * (static_cast<double>(i * i % 10007) / 5003 - 1));
    ++i;
  }
  return tensor;
}

NamedTensors Patterned(NamedTensors weights) {
  for (auto& [name, tensor] : weights) tensor = Pattern(tensor.shape(), 0.1);
  return weights;
}

Value CrossEntropy(const Value& logits) {
  static const Tensor labels = [] {
    std::vector<int64_t> values(kBatch);
    for (int64_t i = 0; i < kBatch; ++i) values[i] = i % kClasses;
    return Tensor::Vector(values);
  }();
  return ad::Mean(ad::SparseSoftmaxCrossEntropyWithLogits(logits, labels));
}

Workload Mlp() {
  const ad::Dense a{"a", 784, 256}, b{"b", 256, 128}, c{"c", 128, 100}, d{"d", 100, kClasses};
  return {Patterned(ad::InitialWeights(0, a, b, c, d)),
          [=, x = Pattern({kBatch, 784}, 1)](const ad::Weights& w) {
            return CrossEntropy(d(w, ad::Relu(c(w, ad::Relu(b(w, ad::Relu(a(w, x))))))));
          }};
}

Workload Chain() {
  return {{{"x", Pattern({4}, 1)}},
          [scale = Value(Tensor::Full(gradpool::DType::kFloat32, {4}, 1.001))](const auto& w) {
            Value y = w["x"];
            for (int i = 0; i < kChainLinks; ++i) y = ad::Tanh(y * scale);
            return ad::Sum(y);
          }};
}

double SumOfMagnitudes(const gradpool::NamedGradients& gradients) {
  double sum = 0;
  for (const auto& [name, gradient] : gradients) {
    sum += ad::Sum(ad::Abs(std::get<Tensor>(gradient))).item();
  }
  return sum;
}

}  // namespace

int main() {
  const std::map<std::string, Workload> workloads = {{"mlp", Mlp()}, {"chain", Chain()}};
  std::string name;
  int repeats = 0;
  while (std::cin >> name >> repeats) {
    const Workload& workload = workloads.at(name);
    ad::LossAndGradients result;
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) {
      result = ad::OrThrow(ad::ValueAndGradients(workload.weights, workload.loss));
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    std::cout << elapsed.count() / repeats << ' ' << SumOfMagnitudes(result.gradients) << '\n'
              << std::flush;
  }
}
