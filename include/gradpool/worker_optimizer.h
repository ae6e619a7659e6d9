// The server's optimizers, run by a worker on variables of its own. Link gradpool::optimizer.
//
//   LocalSteps local = model.OpenLocalSteps().value();
//   WorkerOptimizer inner = WorkerOptimizer::Create(local.variables(), AdamW{.lr = 3e-3}).value();
//   ...
//   if (!inner.Step(local.variables(), gradients).ok() || !local.Step().ok()) ...
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "gradpool/spec.h"

namespace gradpool {

// Each means what it does in a ModelSpec and its Settings.
struct WorkerOptimizerOptions {
  std::map<std::string, Group> groups = {};
  std::optional<double> max_norm = {};
};

// It holds the optimizer's state, which no checkpoint has, and no variables. Use it from one thread
// at a time.
class WorkerOptimizer {
 public:
  // Reads only the names, dtypes and shapes of `variables`. InvalidArgument for what a server would
  // refuse in a model.
  static absl::StatusOr<WorkerOptimizer> Create(const NamedTensors& variables,
                                                const Optimizer& optimizer,
                                                const WorkerOptimizerOptions& options = {});

  WorkerOptimizer(WorkerOptimizer&&) noexcept;
  WorkerOptimizer& operator=(WorkerOptimizer&&) noexcept;
  ~WorkerOptimizer();

  // Updates those of `variables` that have a gradient, as a server's step would. A tensor whose
  // elements something else shares is replaced, and any other is updated in place.
  // InvalidArgument, with no change, for a gradient that does not fit or is not finite.
  absl::Status Step(NamedTensors& variables, const NamedGradients& gradients);

  // As Model::SetHyperparameters.
  absl::Status SetHyperparameters(const Hyperparameters& values, const std::string& group = "");

  // The schedule's position, which each Step advances. A worker that joins late can set it to
  // LocalSteps::local_step. InvalidArgument if it is negative.
  int64_t step() const;
  absl::Status SetStep(int64_t step);

 private:
  struct State;
  explicit WorkerOptimizer(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

}  // namespace gradpool
