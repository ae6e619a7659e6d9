// Recording ops, and going back through them.
#pragma once

#include <memory>

#include "gradpool/autodiff/context.h"
#include "gradpool/autodiff/value.h"

namespace gradpool::autodiff {

struct GradientOptions {
  // A traced loop that gathers from a table collects the table's gradient as slices, and makes them
  // dense when it ends. With this they stay slices, ready to be pushed to a table.
  bool keep_sparse = false;
};

// Records, for as long as it lives, the ops of one context that depend on a watched value.
//
//   EagerContext context;
//   Tape tape(context);
//   Value x = tape.Watch(Tensor::Scalar(3.0));
//   Value dx = tape.Gradients(x * x, {x})[0];
//
// Tapes nest: each records the way back of the others, which gives higher derivatives.
class Tape {
 public:
  enum Lifetime {
    kOneUse,      // Gradients ends the recording, and frees it on the way back.
    kPersistent,  // Gradients can be called any number of times.
  };

  explicit Tape(Context& context, Lifetime lifetime = kOneUse);
  ~Tape();
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  // Throws unless `value` belongs to the tape's context. Only floats ever get gradients.
  void Watch(const Value& value);
  // Makes a value of the tape's context, and watches it.
  [[nodiscard]] Value Watch(Tensor tensor);

  // The gradient of the sum of `target` for each source: a tensor, slices, or absent if none
  // reaches it, in which case using it says why. Throws if an op on the way has no registered
  // gradient.
  Values Gradients(const Value& target, ValueSpan sources, GradientOptions options = {});

  // The general form, computed in `context`, which need not be the one that was recorded. If
  // `upstream` is empty, ones are fed into each target; otherwise it has a gradient for each, or an
  // absent value to leave that target out.
  Values Gradients(Context& context, ValueSpan targets, ValueSpan sources, ValueSpan upstream = {},
                   GradientOptions options = {});

 private:
  std::unique_ptr<Recording> recording_;
};

}  // namespace gradpool::autodiff
