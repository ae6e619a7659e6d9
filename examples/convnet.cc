// Trains a small convolutional network on Fashion-MNIST, eagerly, with two workers and a server.
#include <cinttypes>
#include <cstdio>
#include <random>

#include "examples/data/accuracy.h"
#include "examples/data/fashion_mnist.h"
#include "examples/local_job.h"
#include "gradpool/autodiff.h"

namespace gradpool::examples {
namespace {

namespace ad = autodiff;
using ad::OrThrow;
using ad::Value;

constexpr int kWorkers = 2;
constexpr int64_t kBatch = 64;  // For each worker.
constexpr int64_t kSteps = 2000;

struct Network {
  ad::Convolution first{"first", 1, 16};
  ad::Convolution second{"second", 16, 32};
  ad::Dense hidden{"hidden", 7 * 7 * 32, 128};
  ad::Dense output{"output", 128, FashionMnist::kClasses};

  NamedTensors Initialize() const { return ad::InitialWeights(1, first, second, hidden, output); }

  // Relu and pooling commute, and in this order Relu has a quarter of the work.
  static Value Shrink(const Value& x) {
    return Relu(MaxPool(x, {2, 2}, {2, 2}, ad::Padding::kValid));
  }

  Value Logits(const ad::Weights& w, const Value& images) const {
    Value x = Reshape(images, {-1, FashionMnist::kSide, FashionMnist::kSide, 1});
    x = Shrink(second(w, Shrink(first(w, x))));
    return output(w, Relu(hidden(w, Reshape(x, {-1, hidden.inputs}))));
  }
};

void Work(const Model& model, int worker, const Network& network, const FashionMnist& data) {
  std::mt19937_64 random(worker);
  for (Snapshot now = OrThrow(model.Pull()); now.step < kSteps;) {
    const ImageBatch batch = data.Sample(kBatch, random);
    const auto [loss, gradients] =
        OrThrow(ad::ValueAndGradients(now.variables, [&](const ad::Weights& w) {
          const Value logits = network.Logits(w, batch.images);
          return Mean(SparseSoftmaxCrossEntropyWithLogits(logits, batch.labels));
        }));
    now = OrThrow(model.Step(gradients, now.step, {.metrics = {{"loss", loss}}}));
    if (worker == 0 && now.step % 200 == 0) {
      std::printf("step %4" PRId64 "  loss %.3f\n", now.step, now.metrics.at("loss"));
    }
  }
}

double TestAccuracy(const Network& network, const NamedTensors& weights) {
  constexpr int64_t kAtOnce = 250;
  const FashionMnist data = OrThrow(FashionMnist::Load(FashionMnist::kTest));
  int64_t correct = 0;
  for (int64_t first = 0; first < data.size(); first += kAtOnce) {
    const ImageBatch batch = data.Range(first, first + kAtOnce);
    const Tensor logits = OrThrow(ad::Evaluate(
        weights, [&](const ad::Weights& w) { return network.Logits(w, batch.images); }));
    correct += CountCorrect(logits, batch.labels);
  }
  return static_cast<double>(correct) / static_cast<double>(data.size());
}

double Train() {
  const FashionMnist data = OrThrow(FashionMnist::Load(FashionMnist::kTrain));
  const Network network;
  const Schedule cosine{.decay = Schedule::Decay::kCosine, .decay_steps = kSteps};
  const LocalJob job(
      {.variables = network.Initialize(), .optimizer = Adam{.lr = 3e-3, .schedule = cosine}},
      kWorkers);
  job.Run([&](const Model& model, int worker) { Work(model, worker, network, data); });
  return TestAccuracy(network, OrThrow(job.model().Pull()).variables);
}

}  // namespace
}  // namespace gradpool::examples

int main() { return gradpool::examples::ReportAccuracy(gradpool::examples::Train, /*goal=*/0.90); }
