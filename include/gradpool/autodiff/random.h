// Dropout, noise and sampling.
//
//   Random random(/*seed=*/worker);  // Once, and with another seed on each worker.
//   ... Dropout(x, 0.1, random) ...  // A new draw at each step, whether it is eager or traced.
#pragma once

#include <cstdint>

#include "gradpool/autodiff/context.h"
#include "gradpool/autodiff/value.h"

namespace gradpool::autodiff {

// A source of keys. A random op is a pure function of its key, an int64 scalar, so the gradient of
// a call, a branch or a loop sees the draw that the forward pass saw. It belongs to one thread at a
// time, and cannot be copied, since the copy would repeat its draws.
class Random {
 public:
  // In a trace, each run of the graph or the TracedLoss gets other keys. A function cannot count
  // its calls, so Trace refuses such a Random: pass the function a key.
  explicit Random(uint64_t seed);
  // From an int64 scalar, such as a function's argument or an input that holds the step. If that is
  // symbolic, the same value gives the same draws in every run.
  explicit Random(Value key);

  Random(Random&&) = default;
  Random& operator=(Random&&) = default;

  // Another key at each call and, in a traced loop, at each iteration.
  Value NextKey(Context& context);

 private:
  Value key_;
  int64_t draws_ = 0;
};

// These run in the context of their first argument. If that is a constant, they run in the trace
// whose callback this is: of Trace, a TracedLoss, a branch or a loop. Elsewhere they run at once,
// so Import a constant into a TracingContext of your own.

// Zeroes each element with probability `rate`, and divides the others by 1 - rate.
Value Dropout(const Value& x, double rate, Random& random);
// From logits [..., classes], an int64 class [...] for each row, drawn from its softmax.
Value Categorical(const Value& logits, Random& random);
// Of the dtype and shape of `like`: uniform in [0, 1), and standard normal.
Value RandomUniformLike(const Value& like, Random& random);
Value RandomNormalLike(const Value& like, Random& random);

Value RandomUniform(Context& context, const Shape& shape, Random& random,
                    DType dtype = DType::kFloat32);
Value RandomNormal(Context& context, const Shape& shape, Random& random,
                   DType dtype = DType::kFloat32);

}  // namespace gradpool::autodiff
