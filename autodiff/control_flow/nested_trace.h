// Tracing a branch or a part of a loop into a function of its own.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "gradpool/autodiff/graph.h"

namespace gradpool::autodiff {

// A trace inside another. The values of the outer one that it uses are "captured": they become
// further parameters of its function.
class NestedTrace {
 public:
  // Each requires a tracing context. The first is for a branch, and the second for the condition or
  // the body of a loop.
  explicit NestedTrace(Context& outer);
  NestedTrace(Context& outer, const Types& variables);

  Context& context() { return context_; }
  const Values& parameters() const { return parameters_; }

  // Runs `body`, during which every op on a value of the outer trace is added to this one. Gives
  // its results as values of this trace, or absent as they were.
  Values Run(absl::FunctionRef<Values()> body);

  // Whether a random op in this part of a loop has asked which iteration it is.
  bool needs_iteration() const { return !context_.count_.is_absent(); }
  // Makes that one more parameter.
  Value AddIteration() { return parameters_.emplace_back(context_.Count()); }

  // Appends to `captures` those of this trace's that are not there yet.
  void CollectCaptures(Values& captures) const;

  // A function of the parameters and then `captures`. Its name is `stem` and a hash of its body, so
  // that functions from different traces never claim one name.
  Function Finish(const std::string& stem, ValueSpan captures, ValueSpan results);

 private:
  TracingContext context_;
  Values parameters_;
};

}  // namespace gradpool::autodiff
