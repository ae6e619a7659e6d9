// Follows a job that others train, and prints its test accuracy until the last step. It pushes
// nothing, so no step waits for it.
#include <algorithm>

#include "absl/strings/str_format.h"
#include "examples/fashion_mnist/network.h"
#include "examples/support/demo.h"

namespace gradpool::examples {
namespace {

constexpr int64_t kReportEvery = 200;

Model JoinOnceCreated(const Client& client) {
  while (true) {
    absl::StatusOr<Model> model = client.JoinModel(fashion::kModelName);
    if (!absl::IsNotFound(model.status())) return std::move(model).value();
    absl::SleepFor(absl::Milliseconds(200));
  }
}

double Follow() {
  const ImageBatch test = FashionMnist::Load(FashionMnist::kTest).value().All();
  const Model model = JoinOnceCreated(Connect().value());
  double accuracy = 0;
  for (int64_t step = 0; step < fashion::kSteps;) {
    const int64_t next = std::min(step - step % kReportEvery + kReportEvery, fashion::kSteps);
    const Snapshot now = model.Pull({.min_step = next}).value();
    step = now.step;
    accuracy = fashion::TestAccuracy(now.variables, test);
    absl::PrintF("step %4d: %d gradients, accuracy %.4f\n", step, now.count, accuracy);
  }
  return accuracy;
}

}  // namespace
}  // namespace gradpool::examples

int main() { return gradpool::examples::RunDemo(gradpool::examples::Follow); }
