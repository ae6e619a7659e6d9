// A whole worker. Start any number of them, in any order, with $GRADPOOL_ADDRESS set.
// A step takes the first three gradients, or with --live one from every worker that is alive.
#include <iostream>

#include "examples/data/fashion_mnist.h"
#include "examples/fashion_mnist/network.h"
#include "gradpool/autodiff.h"
#include "gradpool/client.h"

using gradpool::examples::FashionMnist;
namespace ad = gradpool::autodiff;

int main(int argc, char** argv) try {
  const FashionMnist data = FashionMnist::Load(FashionMnist::kTrain).value();
  const fashion::Network network;

  // The first worker to arrive creates the model, and the others join it.
  const gradpool::Schedule cosine = {.decay = gradpool::Schedule::Decay::kCosine,
                                     .decay_steps = fashion::kSteps};
  gradpool::ModelSpec spec = {.variables = network.Initial(),
                              .optimizer = gradpool::Adam{.lr = 2e-3, .schedule = cosine},
                              .settings = {.quorum = 3}};
  if (argc > 1 && argv[1] == std::string("--live")) spec.settings.quorum = gradpool::kLive;
  const gradpool::Client client = gradpool::Connect().value();
  const gradpool::Model model = client.OpenModel(fashion::kModelName, spec).value();
  // Each batch of an epoch is in exactly one step: a stale or dead worker's goes to another.
  const gradpool::Loader loader =
      model.OpenLoader({.size = data.size(), .batch_size = 128}).value();

  for (gradpool::Snapshot now = model.Pull().value(); now.step < fashion::kSteps;) {
    const std::optional<gradpool::Batch> next = loader.Next().value();
    // The others have gone on while this worker waited for the epoch to end.
    if (!next || next->step > now.step) now = model.Pull().value();
    if (!next || now.step >= fashion::kSteps) continue;
    const auto batch = data.Pick(next->indices);
    const auto loss = [&](const ad::Weights& w) {
      return Mean(
          SparseSoftmaxCrossEntropyWithLogits(network.Logits(w, batch.images), batch.labels));
    };
    const ad::LossAndGradients result = ad::ValueAndGradients(now.variables, loss).value();
    // Whether this gradient is in time or stale, what comes back is the weights to go on with.
    now = model.Step(result.gradients, now.step, {.metrics = {{"loss", result.loss}}}).value();
  }
} catch (const absl::BadStatusOrAccess& error) {
  std::cerr << "worker: " << error.status().message() << '\n';
  return 1;
}
