// Starts a daemon and three workers that train an embedding table, and reports on the training.
#include "examples/support/demo.h"

#include "absl/strings/str_format.h"
#include "examples/data/accuracy.h"
#include "examples/data/wordnet.h"
#include "examples/text/classifier.h"

namespace gradpool::examples {
namespace {

constexpr int kWorkers = 3;
constexpr int64_t kReportEvery = 50;

double TestAccuracy(const Model& model, NamedTensors weights, const text::Batch& test) {
  // A read-only lookup, or the test's own words would get rows.
  weights.merge(model.Lookup({{text::kTable, test.ids}}, {.create = false}).value().rows);
  const auto logits = [&](const autodiff::Weights& w) { return text::Logits(w, test); };
  return Accuracy(autodiff::Evaluate(weights, logits).value(), test.labels);
}

double Train() {
  const text::Batch test = text::WholeBatch(WordNet::Load().value().test);
  Job job("text_worker", kWorkers);
  absl::PrintF("A daemon at %s and %d workers learn to sort WordNet's glosses into %d classes.\n\n",
               job.address(), kWorkers, WordNet::kClasses);
  const Model model = job.Join(text::kModelName);

  ProgressTable progress(kReportEvery);
  double accuracy = 0;
  ModelInfo info;
  while (info.step < text::kSteps) {
    absl::SleepFor(absl::Milliseconds(50));
    job.CheckOnWorkers();
    info = model.Info().value();
    if (!progress.IsDue(info.step)) continue;
    const Snapshot now = model.Pull().value();
    accuracy = TestAccuracy(model, now.variables, test);
    progress.Report(now, accuracy, info.stale);
  }
  absl::PrintF("\nThe table has grown to %d rows.\n", info.table_rows.at(text::kTable));
  return accuracy;
}

}  // namespace
}  // namespace gradpool::examples

int main() { return gradpool::examples::RunDemo(gradpool::examples::Train); }
