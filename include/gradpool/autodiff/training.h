// From named weights to a loss and named gradients: what a worker does at each step.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradpool/autodiff/context.h"
#include "gradpool/autodiff/function.h"
#include "gradpool/autodiff/tape.h"
#include "gradpool/autodiff/value.h"
#include "gradpool/tensor.h"

namespace gradpool::autodiff {

// A model's weights as values of one context, which must outlive this object.
class Weights {
 public:
  using Map = std::map<std::string, Value, std::less<>>;

  Weights(Context& context, const NamedTensors& tensors);
  Weights(Context& context, Map values) : context_(&context), values_(std::move(values)) {}

  // Throws if there is no such weight.
  const Value& operator[](std::string_view name) const;

  // Those that begin with "NAME/", under the rest of their names. Throws if there are none.
  Weights Within(std::string_view name) const;

  const Map& values() const { return values_; }
  Context& context() const { return *context_; }

 private:
  Context* context_;
  Map values_;
};

struct LossAndGradients {
  double loss = 0;
  // Leaves out the weights that the loss does not depend on. Never empty.
  NamedGradients gradients;
};

// Runs `loss` eagerly and differentiates its result, a float of one element. Whatever it throws
// comes back as a status. InvalidArgument if no gradient reaches any of the weights.
//
//   auto result = ValueAndGradients(now.variables, [&](const Weights& w) {
//     return Mean(Square(MatMul(inputs, w["slope"]) - targets));
//   });
absl::StatusOr<LossAndGradients> ValueAndGradients(
    const NamedTensors& weights, const std::function<Value(const Weights&)>& loss);

// What `model` gives for these weights, with nothing recorded.
absl::StatusOr<Tensor> Evaluate(const NamedTensors& weights,
                                const std::function<Value(const Weights&)>& model);

using NamedTypes = std::map<std::string, Type>;

NamedTypes TypesOf(const NamedTensors& tensors);

// ValueAndGradients for a loss that is traced once and then run on each batch. Random ops draw anew
// at each run. Thread-safe.
class TracedLoss {
 public:
  using Loss = std::function<Value(const Weights&, ValueSpan inputs)>;

  // InvalidArgument if no gradient reaches any of the weights.
  static absl::StatusOr<TracedLoss> Create(const NamedTypes& weights, const Types& inputs,
                                           const Loss& loss, GradientOptions options = {});

  absl::StatusOr<LossAndGradients> ValueAndGradients(const NamedTensors& weights,
                                                     const std::vector<Tensor>& inputs) const;

 private:
  TracedLoss() = default;

  // From the weights, the inputs and the number of earlier runs to the loss and the gradients.
  Function function_;
  std::shared_ptr<std::atomic<int64_t>> runs_ = std::make_shared<std::atomic<int64_t>>(0);
  std::vector<std::string> weight_names_;
  std::vector<std::string> gradient_names_;
};

}  // namespace gradpool::autodiff
