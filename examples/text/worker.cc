// A whole worker with an embedding table. Start any number, with $GRADPOOL_ADDRESS set.
#include <iostream>
#include <random>

#include "examples/data/wordnet.h"
#include "examples/text/classifier.h"
#include "gradpool/autodiff.h"
#include "gradpool/client.h"

namespace ad = gradpool::autodiff;

int main() try {
  const auto glosses = gradpool::examples::WordNet::Load().value().train;
  std::mt19937_64 random(std::random_device{}());

  // The table starts empty, and a row appears when its id is first looked up.
  const gradpool::Schedule cosine = {.decay = gradpool::Schedule::Decay::kCosine,
                                     .decay_steps = text::kSteps};
  const gradpool::Adagrad adagrad = {
      .lr = 0.2, .initial_accumulator_value = 1e-7, .rowwise = true, .schedule = cosine};
  const gradpool::ModelSpec spec = {
      .variables = text::InitialVariables(),
      .tables = {{text::kTable, {.dim = text::kDim, .optimizer = adagrad}}},
      .optimizer = gradpool::Adam{.lr = 2e-3, .schedule = cosine}};
  const gradpool::Client client = gradpool::Connect().value();
  const gradpool::Model model = client.OpenModel(text::kModelName, spec).value();
  const gradpool::Loader loader =
      model.OpenLoader({.size = std::ssize(glosses), .batch_size = 256}).value();

  for (gradpool::Snapshot now = model.Pull().value(); now.step < text::kSteps;) {
    const std::optional<gradpool::Batch> next = loader.Next().value();
    // The others have gone on while this worker waited for the epoch to end.
    if (!next || next->step > now.step) now = model.Pull().value();
    if (!next || now.step >= text::kSteps) continue;
    const text::Batch batch = text::TrainingBatch(glosses, next->indices, random);
    now.variables.merge(model.Lookup({{text::kTable, batch.ids}}).value().rows);
    const auto loss = [&](const ad::Weights& w) {
      return Mean(SparseSoftmaxCrossEntropyWithLogits(text::Logits(w, batch), batch.labels));
    };
    ad::LossAndGradients result = ad::ValueAndGradients(now.variables, loss).value();
    // The gradient of the rows goes back to the ids that they came from.
    gradpool::Gradient& rows = result.gradients.at(text::kTable);
    rows = gradpool::IndexedSlices{batch.ids, std::get<gradpool::Tensor>(rows)};
    now = model.Step(result.gradients, now.step, {.metrics = {{"loss", result.loss}}}).value();
  }
} catch (const absl::BadStatusOrAccess& error) {
  std::cerr << "worker: " << error.status().message() << '\n';
  return 1;
}
