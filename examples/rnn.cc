// Trains a recurrent network to tell which of 45 kinds of thing a WordNet gloss defines.
//
// The loss is traced once, with a While over the words, and that one graph serves every length and
// batch size. The word vectors are a table on the server. Their gradient leaves the backward loop
// as slices and is pushed as such.
#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <map>
#include <random>
#include <span>

#include "examples/data/accuracy.h"
#include "examples/data/wordnet.h"
#include "examples/local_job.h"
#include "gradpool/autodiff.h"

namespace gradpool::examples {
namespace {

namespace ad = autodiff;
using ad::OrThrow;
using ad::Value;
using ad::ValueSpan;

constexpr int kWorkers = 2;
constexpr int64_t kSteps = 2000;
constexpr size_t kBatch = 48;  // For each worker, at most.
constexpr size_t kMostWords = 16;
constexpr int64_t kWordDim = 64;
constexpr int64_t kUnits = 96;
constexpr char kTable[] = "words";

// Glosses of one length, so that none needs padding.
struct Batch {
  Tensor ids;     // int64 [distinct words]: the rows of the table that it needs.
  Tensor words;   // int64 [length, glosses]: places in `ids`.
  Tensor labels;  // int32 [glosses]

  // What the network takes: the words, and the state to start from.
  std::vector<Tensor> Inputs() const {
    return {words, Tensor::Zeros(DType::kFloat32, {labels.size(), kUnits}), labels};
  }
};

size_t LengthOf(const Gloss& gloss) { return std::min(gloss.words.size(), kMostWords); }

Batch MakeBatch(std::span<const Gloss> glosses) {
  // A table has a row for any id, so a hash does in place of a vocabulary.
  const std::hash<std::string> hash;
  std::map<int64_t, int64_t> places;
  std::vector<int64_t> ids;
  std::vector<int64_t> words;
  // Backwards, because a gloss says most in its first words and the network best recalls the last.
  for (size_t i = LengthOf(glosses[0]); i-- > 0;) {
    for (const Gloss& gloss : glosses) {
      const auto [place, is_new] = places.emplace(hash(gloss.words[i]) / 2, ids.size());
      if (is_new) ids.push_back(place->first);
      words.push_back(place->second);
    }
  }
  std::vector<int32_t> labels(glosses.size());
  std::ranges::transform(glosses, labels.begin(), &Gloss::label);
  const Shape shape = {static_cast<int64_t>(LengthOf(glosses[0])), std::ssize(glosses)};
  return {Tensor::Vector(ids), Tensor::Of(shape, words), Tensor::Vector(labels)};
}

std::vector<Batch> MakeBatches(std::vector<Gloss> glosses) {
  std::mt19937_64 random(1);
  std::ranges::shuffle(glosses, random);
  std::map<size_t, std::vector<Gloss>> by_length;
  for (const Gloss& gloss : glosses) by_length[LengthOf(gloss)].push_back(gloss);
  std::vector<Batch> batches;
  for (const auto& [length, alike] : by_length) {
    for (size_t first = 0; first < alike.size(); first += kBatch) {
      batches.push_back(MakeBatch({&alike[first], std::min(alike.size() - first, kBatch)}));
    }
  }
  std::ranges::shuffle(batches, random);
  return batches;
}

struct Network {
  ad::GruCell cell{"cell", kWordDim, kUnits};
  ad::Dense output{"output", kUnits, WordNet::kClasses};

  // The same code runs traced for training and eagerly for the test.
  Value Logits(const ad::Weights& w, const Value& words, const Value& first_state) const {
    const auto more = [&](ValueSpan loop) { return loop[0] < Dimension(words, 0); };
    const auto read = [&](ValueSpan loop) -> ad::Values {
      const Value& position = loop[0];
      return {position + 1, cell(w, Gather(w[kTable], Gather(words, position)), loop[1])};
    };
    const Value start = Tensor::Zeros(DType::kInt64, {});
    return output(w, While(w.context(), more, read, {start, first_state})[1]);
  }

  ad::TracedLoss TraceLoss(const NamedTensors& variables) const {
    ad::NamedTypes weights = ad::TypesOf(variables);
    weights[kTable] = {DType::kFloat32, {kUnknownDim, kWordDim}};
    const ad::Types inputs = {{DType::kInt64, {kUnknownDim, kUnknownDim}},
                              {DType::kFloat32, {kUnknownDim, kUnits}},
                              {DType::kInt32, {kUnknownDim}}};
    const auto loss = [&](const ad::Weights& w, ValueSpan in) {
      return Mean(SparseSoftmaxCrossEntropyWithLogits(Logits(w, in[0], in[1]), in[2]));
    };
    return OrThrow(ad::TracedLoss::Create(weights, inputs, loss, {.keep_sparse = true}));
  }
};

// The variables, and as a small table the rows that the batch needs.
NamedTensors WithRows(NamedTensors variables, const Model& model, const Batch& batch, bool create) {
  variables.merge(OrThrow(model.Lookup({{kTable, batch.ids}}, {.create = create})).rows);
  return variables;
}

void Work(const Model& model, int worker, const ad::TracedLoss& traced,
          const std::vector<Batch>& batches) {
  for (Snapshot now = OrThrow(model.Pull()); now.step < kSteps;) {
    const Batch& batch = batches[(now.step * kWorkers + worker) % batches.size()];
    const NamedTensors weights = WithRows(now.variables, model, batch, /*create=*/true);
    auto [loss, gradients] = OrThrow(traced.ValueAndGradients(weights, batch.Inputs()));

    // From rows of the small table to rows of the server's.
    auto& rows = std::get<IndexedSlices>(gradients.at(kTable));
    rows = {.indices = ad::Gather(batch.ids, rows.indices).tensor(), .values = rows.values};

    const auto size = static_cast<double>(batch.labels.size());
    now = OrThrow(model.Step(gradients, now.step, {.weight = size, .metrics = {{"loss", loss}}}));
    if (worker == 0 && now.step % 200 == 0) {
      std::printf("step %4" PRId64 "  loss %.3f\n", now.step, now.metrics.at("loss"));
    }
  }
}

double TestAccuracy(const Network& network, const Model& model, const std::vector<Gloss>& glosses) {
  const NamedTensors variables = OrThrow(model.Pull()).variables;
  int64_t correct = 0;
  for (const Batch& batch : MakeBatches(glosses)) {
    const std::vector<Tensor> in = batch.Inputs();
    const Tensor logits = OrThrow(
        ad::Evaluate(WithRows(variables, model, batch, /*create=*/false),
                     [&](const ad::Weights& w) { return network.Logits(w, in[0], in[1]); }));
    correct += CountCorrect(logits, batch.labels);
  }
  return static_cast<double>(correct) / static_cast<double>(glosses.size());
}

double Train() {
  const WordNet data = OrThrow(WordNet::Load());
  const std::vector<Batch> batches = MakeBatches(data.train);
  const Network network;
  const NamedTensors variables = ad::InitialWeights(1, network.cell, network.output);
  const ad::TracedLoss traced = network.TraceLoss(variables);
  const Schedule cosine{.decay = Schedule::Decay::kCosine, .decay_steps = kSteps};
  const LocalJob job({.variables = variables,
                      .tables = {{kTable, {.dim = kWordDim}}},
                      .optimizer = Adam{.lr = 1e-2, .schedule = cosine}},
                     kWorkers);
  job.Run([&](const Model& model, int worker) { Work(model, worker, traced, batches); });
  return TestAccuracy(network, job.model(), data.test);
}

}  // namespace
}  // namespace gradpool::examples

int main() { return gradpool::examples::ReportAccuracy(gradpool::examples::Train, /*goal=*/0.78); }
