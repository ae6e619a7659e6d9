#include "autodiff/control_flow/nested_trace.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "autodiff/graph/encode.h"
#include "autodiff/graph/trace_scope.h"

namespace gradpool::autodiff {
namespace {

// FNV-1a, because the name must be the same in every process, and Abseil's hashes are not.
uint64_t StableHash(const std::string& bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

}  // namespace

NestedTrace::NestedTrace(Context& outer) {
  context_.outer_ = &dynamic_cast<TracingContext&>(outer);
  context_.functions() = outer.functions();
}

NestedTrace::NestedTrace(Context& outer, const Types& variables) : NestedTrace(outer) {
  context_.is_in_loop_ = true;
  for (const Type& type : variables) parameters_.push_back(context_.Placeholder("variable", type));
}

Values NestedTrace::Run(absl::FunctionRef<Values()> body) {
  context_.outer_->nested_ = &context_;
  const absl::Cleanup leave = [&] { context_.outer_->nested_ = nullptr; };
  const TraceScope scope(context_);
  Values results = body();
  for (Value& result : results) {
    if (!result.is_absent()) result = context_.Adopt(result);
  }
  return results;
}

void NestedTrace::CollectCaptures(Values& captures) const {
  const auto identity = [](const Value& value) { return value.impl().identity; };
  for (const Value& value : context_.captures_) {
    if (std::ranges::count(captures, identity(value), identity) == 0) captures.push_back(value);
  }
}

Function NestedTrace::Finish(const std::string& stem, ValueSpan captures, ValueSpan results) {
  std::vector<Endpoint> inputs;
  std::vector<Endpoint> outputs;
  for (const Value& value : parameters_) inputs.push_back(context_.EndpointOf(value));
  for (const Value& value : captures) inputs.push_back(context_.EndpointOf(value));
  for (const Value& value : results) outputs.push_back(context_.EndpointOf(value));
  auto body =
      std::make_shared<FunctionBody>(Extract(context_.graph().node_list(), inputs, outputs));
  const std::string name = absl::StrFormat("%s_%016x", stem, StableHash(Encode(*body)));
  return Define(name, std::move(body), context_.functions());
}

}  // namespace gradpool::autodiff
