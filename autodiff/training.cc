#include "gradpool/autodiff/training.h"

#include "autodiff/fail.h"
#include "autodiff/graph/replay.h"
#include "autodiff/graph/trace_scope.h"
#include "autodiff/types.h"
#include "base/text/text.h"
#include "gradpool/autodiff/graph.h"

namespace gradpool::autodiff {
namespace {

struct Differentiated {
  Value loss;
  Weights::Map gradients;  // None is absent.
};

Differentiated DifferentiateLoss(const Weights& weights, absl::FunctionRef<Value()> compute,
                                 GradientOptions options) {
  Tape tape(weights.context());
  Values sources;
  for (const auto& [name, value] : weights.values()) {
    tape.Watch(value);
    sources.push_back(value);
  }
  Differentiated result{compute()};
  const Type& type = result.loss.type();
  if (!IsFloat(type.dtype) || (IsFullyKnown(type.shape) && NumElements(type.shape.dims()) != 1)) {
    Fail("the loss is %s, expected a float scalar; take its Mean or Sum", ToString(type));
  }
  const Values gradients = tape.Gradients(result.loss, sources, options);
  const Value* gradient = gradients.data();
  for (const auto& [name, value] : weights.values()) {
    if (*gradient) result.gradients.emplace(name, *gradient);
    ++gradient;
  }
  if (result.gradients.empty()) {
    Fail(
        "the loss depends on none of the weights (%s), so nothing would be trained. Compute it "
        "from the Weights that the callback is given, not from the tensors that they were made "
        "of. No gradient passes through tensor(), item(), StopGradient or an integer",
        QuoteKeys(weights.values()));
  }
  return result;
}

}  // namespace

Weights::Weights(Context& context, const NamedTensors& tensors) : context_(&context) {
  for (const auto& [name, tensor] : tensors) values_.emplace(name, context.Import(tensor));
}

const Value& Weights::operator[](std::string_view name) const {
  const auto it = values_.find(name);
  if (it == values_.end()) {
    Fail("there is no weight %s; the weights are %s", Quote(name), QuoteKeys(values_));
  }
  return it->second;
}

Weights Weights::Within(std::string_view name) const {
  const std::string prefix = std::string(name) + "/";
  Map inner;
  for (auto it = values_.lower_bound(prefix); it != values_.end() && it->first.starts_with(prefix);
       ++it) {
    inner.emplace_hint(inner.end(), it->first.substr(prefix.size()), it->second);
  }
  if (inner.empty()) {
    Fail("no weight begins with %s; the weights are %s", Quote(prefix), QuoteKeys(values_));
  }
  return {*context_, std::move(inner)};
}

absl::StatusOr<LossAndGradients> ValueAndGradients(
    const NamedTensors& weights, const std::function<Value(const Weights&)>& loss) {
  return Try([&] {
    EagerContext context;
    const Weights values(context, weights);
    const Differentiated found = DifferentiateLoss(values, [&] { return loss(values); }, {});
    LossAndGradients result{found.loss.item()};
    for (const auto& [name, gradient] : found.gradients) {
      result.gradients.emplace(name, gradient.tensor_or_slices());
    }
    return result;
  });
}

absl::StatusOr<Tensor> Evaluate(const NamedTensors& weights,
                                const std::function<Value(const Weights&)>& model) {
  return Try([&] {
    EagerContext context;
    return Tensor(model(Weights(context, weights)).tensor());
  });
}

NamedTypes TypesOf(const NamedTensors& tensors) {
  NamedTypes types;
  for (const auto& [name, tensor] : tensors) types[name] = {tensor.dtype(), tensor.shape()};
  return types;
}

absl::StatusOr<TracedLoss> TracedLoss::Create(const NamedTypes& weights, const Types& inputs,
                                              const Loss& loss, GradientOptions options) {
  return Try([&] {
    TracedLoss traced;
    TracingContext context;
    const TraceScope scope(context);
    Values parameters;
    Weights::Map by_name;
    for (const auto& [name, type] : weights) {
      traced.weight_names_.push_back(name);
      by_name.emplace(name, parameters.emplace_back(context.Placeholder("argument", type)));
    }
    for (const Type& type : inputs) parameters.push_back(context.Placeholder("argument", type));
    const Weights values(context, std::move(by_name));
    const Differentiated found = DifferentiateLoss(
        values, [&] { return loss(values, ValueSpan(parameters).subspan(weights.size())); },
        options);
    parameters.push_back(context.CountsWithin(nullptr)[0]);

    std::vector<std::string> from;
    for (const Value& parameter : parameters) from.push_back(context.NameOf(parameter));
    std::vector<std::string> to = {context.NameOf(found.loss)};
    for (const auto& [name, gradient] : found.gradients) {
      traced.gradient_names_.push_back(name);
      to.push_back(context.NameOf(gradient));
    }
    traced.function_ = OrThrow(context.graph().ToFunction("loss_and_gradients", from, to));
    return traced;
  });
}

absl::StatusOr<LossAndGradients> TracedLoss::ValueAndGradients(
    const NamedTensors& weights, const std::vector<Tensor>& inputs) const {
  return Try([&] {
    EagerContext context;
    const Types& expected = function_.parameters();
    const size_t num_inputs = expected.size() - weight_names_.size() - 1;
    if (inputs.size() != num_inputs) Fail("got %d inputs, expected %d", inputs.size(), num_inputs);
    Values arguments;
    const auto add = [&](const Value& value, const std::string& what) {
      if (!Compatible(value.type(), expected[arguments.size()])) {
        Fail("%s is %s, but was traced as %s", what, ToString(value.type()),
             ToString(expected[arguments.size()]));
      }
      arguments.push_back(value);
    };
    const Weights values(context, weights);
    for (const std::string& name : weight_names_) add(values[name], "weight " + Quote(name));
    for (size_t i = 0; i < inputs.size(); ++i) add(inputs[i], "input " + std::to_string(i));
    arguments.push_back(Tensor::Scalar((*runs_)++));

    const Values outputs = Inline(context, function_, arguments);
    LossAndGradients result{outputs[0].item()};
    for (size_t i = 0; i < gradient_names_.size(); ++i) {
      result.gradients.emplace(gradient_names_[i], outputs[i + 1].tensor_or_slices());
    }
    return result;
  });
}

}  // namespace gradpool::autodiff
