// The short way to write a built-in op's gradient: what to keep, and a formula.
#pragma once

#include <cstddef>

#include "autodiff/op.h"
#include "autodiff/ops/gradient_ops.h"
#include "gradpool/autodiff/ops.h"

namespace gradpool::autodiff {

// What the tape holds of an operation until its gradient has been computed. Combine them with |.
enum Keep : unsigned {
  kKeepNothing = 0,
  kKeepInputShapes = 1,
  kKeepFirstInput = 2 | kKeepInputShapes,
  kKeepSecondInput = 4 | kKeepInputShapes,
  kKeepInputs = 8 | kKeepFirstInput | kKeepSecondInput,
  kKeepOutputShapes = 16,
  kKeepOutputs = 32 | kKeepOutputShapes,
};

// What a formula works from. Every value that it gives is of the context of the way back.
struct Backward {
  Context& context;
  const GradientRequest& request;
  const Attributes& attributes;
  ValueSpan kept_inputs;
  ValueSpan kept_outputs;

  size_t num_inputs() const { return request.needed.size(); }
  bool needs(size_t input) const { return request.needed[input]; }

  Value x(size_t input = 0) const { return context.Import(kept_inputs[input]); }
  Value y(size_t output = 0) const { return context.Import(kept_outputs[output]); }
  // Only the dtype and shape of x.
  Value like(size_t input = 0) const { return context.Import(OutlineOf(kept_inputs[input])); }

  // An output's gradient as a tensor, or zeros if it has none, which needs the output's shape.
  Value dy(size_t output = 0) const;

  // Sums `gradient` over the axes along which an input was broadcast.
  Value Unbroadcast(const Value& gradient, size_t input) const;
};

// Gives the gradients of the first inputs; those of the rest are absent.
using Formula = Values (*)(const Backward&);

GradientFactory Rule(unsigned keep, Formula formula);

// What a fused op computes, in terms of simpler ops.
using Unfused = Values (*)(ValueSpan inputs, const Attributes& attributes);

Values DifferentiateUnfused(const Backward& backward, Unfused unfused);

// For the fused gradients of ops. Only higher orders differentiate them, so that need not be fast.
template <Unfused kUnfused>
GradientFactory AsUnfused() {
  return Rule(kKeepInputs, [](const Backward& b) { return DifferentiateUnfused(b, kUnfused); });
}

// For an op through which no gradient passes.
GradientFactory NoGradient();

}  // namespace gradpool::autodiff
