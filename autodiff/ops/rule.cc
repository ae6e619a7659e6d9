#include "autodiff/ops/rule.h"

#include "autodiff/types.h"

namespace gradpool::autodiff {
namespace {

class RuleGradient final : public GradientFunction {
 public:
  RuleGradient(unsigned keep, Formula formula, const OpCall& call, ValueSpan outputs)
      : formula_(formula), attributes_(call.attributes) {
    const auto keeps = [keep](Keep what) { return (keep & what) == what; };
    for (size_t i = 0; keeps(kKeepInputShapes) && i < call.inputs.size(); ++i) {
      const bool whole = keeps(i == 0 ? kKeepFirstInput : i == 1 ? kKeepSecondInput : kKeepInputs);
      inputs_.push_back(whole ? call.inputs[i] : OutlineOf(call.inputs[i]));
    }
    for (size_t i = 0; keeps(kKeepOutputShapes) && i < outputs.size(); ++i) {
      outputs_.push_back(keeps(kKeepOutputs) ? outputs[i] : OutlineOf(outputs[i]));
    }
  }

  Values Compute(Context& context, const GradientRequest& request) const override {
    Values gradients = formula_({context, request, attributes_, inputs_, outputs_});
    gradients.resize(request.needed.size());
    return gradients;
  }

 private:
  const Formula formula_;
  const Attributes attributes_;
  Values inputs_;
  Values outputs_;
};

}  // namespace

Value Backward::dy(size_t output) const {
  if (const Value& given = request.upstream[output]) return ToDense(given);
  return ZerosLike(context.Import(OutlineOf(kept_outputs[output])));
}

Value Backward::Unbroadcast(const Value& gradient, size_t input) const {
  const PartialShape& shape = kept_inputs[input].shape();
  if (shape == gradient.shape() && IsFullyKnown(shape)) return gradient;
  return SumLike(gradient, like(input));
}

GradientFactory Rule(unsigned keep, Formula formula) {
  return [=](const OpCall& call, ValueSpan outputs) {
    return std::make_unique<RuleGradient>(keep, formula, call, outputs);
  };
}

Values DifferentiateUnfused(const Backward& backward, Unfused unfused) {
  Tape tape(backward.context);
  Values inputs;
  for (size_t i = 0; i < backward.num_inputs(); ++i) {
    // One value can be two inputs, and each has a gradient of its own.
    inputs.push_back(Identity(backward.x(i)));
    if (backward.needs(i)) tape.Watch(inputs.back());
  }
  const Values outputs = unfused(inputs, backward.attributes);
  return tape.Gradients(backward.context, outputs, inputs, backward.request.upstream);
}

GradientFactory NoGradient() {
  return [](const OpCall& /*call*/, ValueSpan /*outputs*/) { return nullptr; };
}

}  // namespace gradpool::autodiff
