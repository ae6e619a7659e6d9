// How large a push's gradients are, and whether a step could compute with them.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "gradpool/tensor.h"
#include "model/layout.h"

namespace gradpool {

// Each push is judged alone, and must leave room for a million like it. A running total would let
// one worker fill the sum to the brim, and then refuse the honest pushes that follow.
struct PushSize {
  // With a smaller sum of squares, times the square of a weight above 1, nothing can overflow.
  static constexpr double kHarmlessSquares = 1e30;

  // Adds one variable's or table's finite gradient, element by element.
  void Measure(const Tensor& values, double weight, const Layout::Entry& entry,
               const ModelSpec& spec);
  // Adds another shard's part of the push.
  void Add(const PushSize& part);

  // InvalidArgument if the push would overflow.
  absl::Status Check(bool is_clipped) const;

  double squares = 0;  // Before the weight, and without the buffers.
  // Why the sum or the norm would overflow, and why the optimizer's state would. Mostly empty.
  std::string overflow;
  std::string overflow_unless_clipped;
};

}  // namespace gradpool
