// Where ops run.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "gradpool/autodiff/function.h"
#include "gradpool/autodiff/value.h"

namespace gradpool::autodiff {

class Attributes;
class Recording;
struct Op;
struct OpCall;

// EagerContext computes each op at once, and TracingContext adds it to a graph. Code that is
// written against this class, as every gradient is, works in both.
//
// A context and its tapes belong to one thread at a time. Different contexts share nothing.
class Context {
 public:
  // What values and tapes hold in place of a pointer. It is cleared when the context ends.
  using Handle = std::shared_ptr<Context* const>;

  virtual ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  virtual bool is_tracing() const = 0;

  // The functions that ops here can refer to by name.
  virtual FunctionLibrary& functions() = 0;

  // `value` as a value of this context. To a tape the two are the same. Throws for a symbolic value
  // that this context cannot see.
  Value Import(const Value& value) { return current().Adopt(value); }

  // This context or, while a branch or a loop body is being traced inside it, the innermost such.
  Context& current();

  // Whether any tape is recording here.
  bool is_recording() const;

  // For the library's own use; Operation is the way to run an op by name.
  Values Execute(const Op& op, ValueSpan inputs, const Attributes& attributes,
                 std::string_view node_name = {});
  Handle handle() const { return handle_; }

 protected:
  Context();

 private:
  friend class NestedTrace;
  friend class Recording;
  friend class TracingContext;

  virtual Value Adopt(const Value& value) = 0;
  // Gives the outputs of a call that has been checked, and found to have these types.
  virtual Values Produce(const Op& op, const OpCall& call, Types types,
                         std::string_view node_name) = 0;

  const std::shared_ptr<Context*> handle_;
  Context* nested_ = nullptr;
  std::vector<Recording*> recordings_;
};

class EagerContext final : public Context {
 public:
  EagerContext() = default;

  bool is_tracing() const override { return false; }
  FunctionLibrary& functions() override { return functions_; }

 private:
  Value Adopt(const Value& value) override;
  Values Produce(const Op& op, const OpCall& call, Types types,
                 std::string_view node_name) override;

  FunctionLibrary functions_;
};

}  // namespace gradpool::autodiff
