// What is behind a Value.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "autodiff/sparse_sum.h"
#include "gradpool/autodiff/context.h"
#include "gradpool/autodiff/value.h"

namespace gradpool::autodiff {

// An output of a node.
struct Endpoint {
  int node = 0;
  int output = 0;

  auto operator<=>(const Endpoint&) const = default;
};

using History = std::vector<Value>;
using Payload = std::variant<Tensor, SparseSum, History, Endpoint>;

// A value does not point to the op that made it, so no chain of ops is ever freed by recursion.
struct Value::Impl {
  // Tapes know a value by this. Importing it into another context keeps it.
  uint64_t identity;
  Context::Handle home;  // Null for a constant.
  Type type;
  Payload payload;

  // Null for a constant, and once the context has ended.
  Context* context() const { return home ? *home : nullptr; }
};

// A value with an identity of its own.
Value NewValue(Context::Handle home, Type type, Payload payload);

// A stand-in for `value` as an input of which an op reads only the dtype and shape. Where it can,
// it lets go of the elements, or of the node that computes them.
Value OutlineOf(const Value& value);

Value FromGradient(const Gradient& gradient);

}  // namespace gradpool::autodiff
