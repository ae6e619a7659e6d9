// A whole worker. Start any number of them, in any order, with $GRADPOOL_ADDRESS set.
// A step takes the first three gradients, or with --live one from every worker that is alive.
#include <iostream>
#include <random>

#include "examples/data/fashion_mnist.h"
#include "examples/fashion_mnist/network.h"
#include "gradpool/autodiff.h"
#include "gradpool/client.h"

using gradpool::examples::FashionMnist;
namespace ad = gradpool::autodiff;

int main(int argc, char** argv) try {
  const FashionMnist data = FashionMnist::Load(FashionMnist::kTrain).value();
  const fashion::Network network;
  std::mt19937_64 random(std::random_device{}());

  // The first worker to arrive creates the model, and the others join it.
  const gradpool::Schedule cosine = {.decay = gradpool::Schedule::Decay::kCosine,
                                     .decay_steps = fashion::kSteps};
  gradpool::ModelSpec spec = {.variables = network.Initial(),
                              .optimizer = gradpool::Adam{.lr = 2e-3, .schedule = cosine},
                              .settings = {.quorum = 3}};
  if (argc > 1 && argv[1] == std::string("--live")) spec.settings.quorum = gradpool::kLive;
  const gradpool::Client client = gradpool::Connect().value();
  const gradpool::Model model = client.OpenModel(fashion::kModelName, spec).value();

  for (gradpool::Snapshot now = model.Pull().value(); now.step < fashion::kSteps;) {
    const auto batch = data.Sample(128, random);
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
