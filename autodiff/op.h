// An op as the registry holds it, and how the library's own code runs one.
#pragma once

#include <limits>
#include <optional>
#include <string_view>
#include <vector>

#include "autodiff/value_impl.h"
#include "gradpool/autodiff/registry.h"

namespace gradpool::autodiff {

// Built-in ops can do more than an OpDefinition says. Each has a `kernel`, a `forward` or `expand`.
struct Op {
  std::string name;
  // Those that a user may give. The library's own calls can have more, such as "history".
  std::vector<AttributeDefinition> attributes;
  // Set for a user's op that lists none.
  bool takes_any_attribute = false;
  decltype(OpDefinition::infer) infer;
  decltype(OpDefinition::kernel) kernel;
  // Gives the one output itself, so that it can share an input's elements or not be dense.
  Payload (*forward)(const OpCall& call, const Type& output) = nullptr;
  // Runs other ops in this one's place, in an eager context, so that its tapes see those.
  Values (*expand)(Context& context, const OpCall& call, const Types& outputs) = nullptr;
  // Whether tapes must see this call whole in spite of `expand`.
  bool (*is_opaque)(const OpCall& call) = nullptr;

  // Of the inputs from this one on, only the dtype and shape are read. They get no gradient.
  size_t first_outline = std::numeric_limits<size_t>::max();
  // Otherwise slices are made dense before the op sees them.
  bool takes_any_layout = false;

  // Empty for an op whose gradient may be registered later.
  GradientFactory gradient;
};

using OpList = std::vector<Op>;

// Throws if there is none. The op lives as long as the process.
const Op& FindOp(std::string_view name);
// The same, but the built-in op even where a user's has taken its name.
const Op& FindOwnOp(std::string_view name);

// Null if the op has no gradient.
const GradientFactory* FindGradient(const Op& op);

// `given`, and the op's defaults for what it lacks.
Attributes WithDefaults(const Op& op, Attributes given);

// Runs a built-in op in the context of its inputs.
Values ApplyForAll(std::string_view op, ValueSpan inputs, const Attributes& attributes = {});
Value Apply(std::string_view op, ValueSpan inputs, const Attributes& attributes = {});

}  // namespace gradpool::autodiff
