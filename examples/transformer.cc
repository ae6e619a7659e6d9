// Trains a transformer to predict the next byte of WordNet's glosses, with two workers.
//
//   transformer [--local] [--steps N] [--save FOLDER]
//
// With --local each worker runs AdamW itself, and the server merges their progress. --save leaves a
// checkpoint in FOLDER/data, for `gradpool export`, and the prompt's logits in FOLDER/logits.txt.
#include <algorithm>
#include <cctype>
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "examples/data/wordnet.h"
#include "examples/local_job.h"
#include "gradpool/autodiff.h"
#include "gradpool/worker_optimizer.h"

ABSL_FLAG(bool, local, false, "Take local steps");
ABSL_FLAG(uint16_t, steps, 1000, "Of each worker");
ABSL_FLAG(std::string, save, "", "A folder for the checkpoint");

namespace gradpool::examples {
namespace {

namespace ad = autodiff;
using ad::OrThrow;
using ad::Value;

constexpr int kWorkers = 2;
constexpr int64_t kBatch = 16;  // For each worker.
constexpr int64_t kBytes = 256, kLength = 64, kWidth = 96;
constexpr double kMaxNorm = 1;
constexpr char kPrompt[] = "a small animal that";

struct Network {
  ad::Embedding bytes{"bytes", kBytes, kWidth};
  ad::PositionEmbedding positions{"positions", kLength, kWidth};
  ad::Stack<ad::TransformerBlock> blocks{
      "blocks", 2, {.width = kWidth, .heads = 4, .causal = true}};
  ad::LayerNormalization norm{"norm", kWidth};
  ad::Dense output{"output", kWidth, kBytes};

  NamedTensors Initialize() const {
    return InitialWeights(1, bytes, positions, blocks, norm, output);
  }

  // From ids [..., length], a row of logits for each.
  Value Logits(const ad::Weights& w, const Value& ids) const {
    const Value x = blocks(w, positions(w, bytes(w, ids)), /*random=*/nullptr);
    return Reshape(output(w, norm(w, x)), {-1, kBytes});
  }

  // In nats a byte, on some of `count` windows that are spread evenly over `text`.
  Value Loss(const ad::Weights& w, const std::string& text, int64_t count,
             const std::vector<int64_t>& windows) const {
    std::vector<int64_t> ids, labels;
    for (const int64_t window : windows) {
      const int64_t start = window * (std::ssize(text) - kLength - 1) / count;
      for (int64_t i = start; i < start + kLength; ++i) {
        ids.push_back(static_cast<unsigned char>(text[i]));
        labels.push_back(static_cast<unsigned char>(text[i + 1]));
      }
    }
    const Value logits = Logits(w, Reshape(Tensor::Vector(ids), {-1, kLength}));
    return Mean(SparseSoftmaxCrossEntropyWithLogits(logits, Tensor::Vector(labels)));
  }

  // Of the byte that follows `text`.
  Tensor NextLogits(const NamedTensors& weights, const std::string& text) const {
    const int64_t length = std::min(std::ssize(text), kLength);
    std::vector<int64_t> ids;
    for (const unsigned char c : text.substr(text.size() - length)) ids.push_back(c);
    const auto run = [&](const ad::Weights& w) { return Logits(w, Tensor::Vector(ids)); };
    return OrThrow(ad::Evaluate(weights, run)).Rows(length - 1, length);
  }
};

std::string Joined(const std::vector<Gloss>& glosses) {
  std::string text;
  for (const Gloss& gloss : glosses) text += gloss.text + "\n";
  return text;
}

// One epoch, which the ledger shares out. With `inner` the worker takes local steps.
void Work(const Model& model, const std::string& text, int64_t windows,
          const std::optional<Optimizer>& inner) {
  const Loader loader = OrThrow(model.OpenLoader({.size = windows, .batch_size = kBatch}));
  const auto learn = [&](const NamedTensors& weights, const Batch& batch) {
    return OrThrow(ad::ValueAndGradients(weights, [&](const ad::Weights& w) {
      return Network().Loss(w, text, windows, batch.indices);
    }));
  };
  if (inner) {
    const LocalSteps local = OrThrow(model.OpenLocalSteps());
    auto optimizer =
        OrThrow(WorkerOptimizer::Create(local.variables(), *inner, {.max_norm = kMaxNorm}));
    while (const std::optional<Batch> batch = OrThrow(loader.Next())) {
      const auto [loss, gradients] = learn(local.variables(), *batch);
      OrThrow(optimizer.Step(local.variables(), gradients));
      OrThrow(local.Step({.metrics = {{"loss", loss}}}));
    }
    return OrThrow(local.Close());
  }
  Snapshot now = OrThrow(model.Pull());
  while (const std::optional<Batch> batch = OrThrow(loader.Next())) {
    if (batch->step > now.step) now = OrThrow(model.Pull());
    const auto [loss, gradients] = learn(now.variables, *batch);
    now = OrThrow(model.Step(gradients, now.step, {.metrics = {{"loss", loss}}}));
  }
}

void Report(const NamedTensors& weights, const std::string& held_out) {
  constexpr int64_t kWindows = 1024, kAtOnce = 64;
  const Network network;
  std::vector<int64_t> windows(kAtOnce);
  double sum = 0;
  for (int64_t first = 0; first < kWindows; first += kAtOnce) {
    std::iota(windows.begin(), windows.end(), first);
    const auto loss = [&](const ad::Weights& w) {
      return network.Loss(w, held_out, kWindows, windows);
    };
    sum += OrThrow(ad::Evaluate(weights, loss)).item();
  }
  std::printf("held-out loss %.4f\n\n", sum * kAtOnce / kWindows);

  ad::Random random(1);
  std::string text = kPrompt;
  while (text.size() < 400) {
    const auto [logits, bytes] = TopK(network.NextLogits(weights, text), 5);
    const Value choice = Reshape(Categorical(logits, random), {1, 1});
    text += static_cast<char>(TakeAlong(bytes, choice).item());
  }
  // An untrained model writes any byte, and some would upset a terminal.
  std::ranges::replace_if(text, [](unsigned char c) { return c != '\n' && !std::isprint(c); }, '?');
  std::puts(text.c_str());
}

void Train(bool is_local, int64_t steps, const std::string& folder) {
  const WordNet data = OrThrow(WordNet::Load());
  const std::string text = Joined(data.train);
  const AdamW adam{.lr = 5e-3,
                   .schedule = {.warmup_steps = 100,
                                .decay = Schedule::Decay::kCosine,
                                .decay_steps = std::max<int64_t>(steps - 100, 1)}};
  ModelSpec spec{
      .variables = Network().Initialize(), .optimizer = adam, .settings = {.max_norm = kMaxNorm}};
  std::optional<Optimizer> inner;
  if (is_local) {
    inner = std::exchange(spec.optimizer, Sgd{.lr = 0.7, .momentum = 0.3, .nesterov = true});
    spec.settings.max_norm.reset();
  }
  const LocalJob job(spec, kWorkers, {.data_dir = folder.empty() ? "" : folder + "/data"});
  if (steps > 0) {
    std::printf("training %d workers for %" PRId64 " steps\n", kWorkers, steps);
    job.Run([&](const Model& model, int) { Work(model, text, steps * kWorkers * kBatch, inner); });
  }

  const NamedTensors weights = OrThrow(job.model().Pull()).variables;
  Report(weights, Joined(data.test));
  if (folder.empty()) return;
  OrThrow(job.model().Checkpoint());
  std::ofstream file(folder + "/logits.txt");
  file.exceptions(std::ios::failbit | std::ios::badbit);
  for (const double logit : Network().NextLogits(weights, kPrompt).ToDoubles())
    file << logit << '\n';
  file.close();
}

}  // namespace
}  // namespace gradpool::examples

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  const absl::Status status = gradpool::autodiff::Try([] {
    gradpool::examples::Train(absl::GetFlag(FLAGS_local), absl::GetFlag(FLAGS_steps),
                              absl::GetFlag(FLAGS_save));
  });
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
