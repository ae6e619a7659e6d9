// The demo's network, which its workers train and its driver evaluates.
#pragma once

#include <cstdint>

#include "examples/data/accuracy.h"
#include "examples/data/fashion_mnist.h"
#include "gradpool/autodiff.h"

namespace fashion {

inline constexpr char kModelName[] = "fashion-mnist";
inline constexpr int64_t kSteps = 2400;

struct Network {
  gradpool::autodiff::Dense first{"first", 784, 256};
  gradpool::autodiff::Dense second{"second", 256, 128};
  gradpool::autodiff::Dense third{"third", 128, 100};
  gradpool::autodiff::Dense output{"output", 100, 10};

  gradpool::NamedTensors Initial() const {
    return InitialWeights(/*seed=*/1, first, second, third, output);
  }

  gradpool::autodiff::Value Logits(const gradpool::autodiff::Weights& w,
                                   const gradpool::Tensor& images) const {
    return output(w, Relu(third(w, Relu(second(w, Relu(first(w, images)))))));
  }
};

inline double TestAccuracy(const gradpool::NamedTensors& weights,
                           const gradpool::examples::ImageBatch& test) {
  const auto logits = [&](const gradpool::autodiff::Weights& w) {
    return Network().Logits(w, test.images);
  };
  return gradpool::examples::Accuracy(gradpool::autodiff::Evaluate(weights, logits).value(),
                                      test.labels);
}

}  // namespace fashion
