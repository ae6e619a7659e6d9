// Adding ops and gradients of your own. The registry is process-wide and thread-safe.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "gradpool/autodiff/attributes.h"
#include "gradpool/autodiff/context.h"
#include "gradpool/autodiff/tape.h"
#include "gradpool/autodiff/value.h"

namespace gradpool::autodiff {

// One use of an op. It is a view: copy what has to outlive the callback that gets it.
struct OpCall {
  std::string_view op;
  ValueSpan inputs;
  const Attributes& attributes;
};

struct AttributeDefinition {
  std::string name;
  // What the op sees if the attribute is not given. With none it is then missing.
  std::optional<Attribute> default_value = std::nullopt;
};

// An Error thrown by either function reaches the caller with the op's name and the types of its
// inputs in front.
struct OpDefinition {
  std::string name;
  // Checks the call and gives the types of its outputs. While tracing, the inputs have no elements
  // and their shapes may be partly unknown; otherwise the shapes given must be fully known. Read
  // only the inputs' dtypes and shapes.
  std::function<Types(const OpCall&)> infer;
  // Fills `outputs`, which are allocated as `infer` said. Every input is a dense tensor.
  std::function<void(const OpCall&, absl::Span<Tensor> outputs)> kernel;
  // If any are listed, Operation and the C API refuse all others. Otherwise they pass on any.
  std::vector<AttributeDefinition> attributes = {};
};

// AlreadyExists if the name is taken. A built-in op that the first release lacked, such as
// LayerNorm, gives up its name instead. It is then "gradpool.LayerNorm", which ops.h goes on using.
absl::Status RegisterOp(OpDefinition definition);

// Every op's name, in order.
std::vector<std::string> RegisteredOps();

struct GradientRequest {
  // A tensor or slices for each output. Absent for those that got no gradient, but never for all.
  ValueSpan upstream;
  // For each input, whether its gradient is of any use.
  absl::Span<const bool> needed;
  GradientOptions options;
};

// The way back through one recorded operation.
class GradientFunction {
 public:
  virtual ~GradientFunction() = default;

  // Gives a gradient for each input, of its dtype and shape, or an absent value. `context` need not
  // be the one that ran the operation, so pass what was saved from it through `context.Import`.
  virtual Values Compute(Context& context, const GradientRequest& request) const = 0;
};

// Called as a tape records an operation, to save what the gradient will need and no more. A null
// result means that no gradient passes through it.
using GradientFactory =
    std::function<std::unique_ptr<GradientFunction>(const OpCall& call, ValueSpan outputs)>;

// NotFound if there is no such op, and AlreadyExists if it has a gradient.
absl::Status RegisterGradient(std::string_view op, GradientFactory factory);

}  // namespace gradpool::autodiff
