// Running any registered op by its name.
#pragma once

#include <string>
#include <string_view>

#include "gradpool/autodiff/attributes.h"
#include "gradpool/autodiff/context.h"
#include "gradpool/autodiff/value.h"

namespace gradpool::autodiff {

//   Value y = Operation(context, "Gelu").AddInput(x).SetAttribute("approximate",
//   true).Execute()[0];
//
// The context must outlive the operation.
class Operation {
 public:
  explicit Operation(Context& context) : context_(&context) {}
  Operation(Context& context, std::string_view op) : context_(&context) { Reset(op); }

  // Forgets the inputs, attributes and node name. Throws for an op that is not registered, and for
  // a device other than the CPU, which is "", "CPU", "CPU:0" or "/device:CPU:0" in either case.
  Operation& Reset(std::string_view op, std::string_view device = "");

  Operation& AddInput(Value input);
  // The op and its gradient see all inputs as one sequence, in the order of adding.
  Operation& AddInputList(ValueSpan inputs);
  Operation& SetAttribute(std::string name, Attribute value);
  // What a tracing context calls the node. It adds a suffix if the name is taken.
  Operation& SetNodeName(std::string name);

  // Runs the op, and records it on each of the context's tapes that watches an input. An
  // attribute that was not set has its default in ops.h. Throws for one that the op does not take.
  Values Execute() const;

 private:
  Context* context_;
  const Op* op_ = nullptr;
  Values inputs_;
  Attributes attributes_;
  std::string node_name_;
};

}  // namespace gradpool::autodiff
