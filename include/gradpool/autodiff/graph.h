// Graphs: tracing them, cutting functions out of them, storing them and running them.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradpool/autodiff/context.h"
#include "gradpool/autodiff/function.h"
#include "gradpool/autodiff/tape.h"
#include "gradpool/autodiff/value.h"

namespace gradpool::autodiff {

class NodeList;
struct Endpoint;

// Nodes, and the functions that they can call. An output of a node is named "node:1", and the first
// also just "node". Const methods may be called from any number of threads.
class Graph {
 public:
  Graph();
  Graph(const Graph& other);
  Graph& operator=(const Graph& other);
  ~Graph();

  FunctionLibrary& functions() { return functions_; }
  const FunctionLibrary& functions() const { return functions_; }

  struct NodeSummary {
    std::string name;
    std::string op;
  };
  // Each comes after its inputs.
  std::vector<NodeSummary> nodes() const;

  // The part of the graph that computes `outputs` from `inputs`, which need not be placeholders.
  absl::StatusOr<Function> ToFunction(const std::string& name,
                                      const std::vector<std::string>& inputs,
                                      const std::vector<std::string>& outputs) const;

  // Computes `fetches`, and only what they need. Any output can be fed, with a tensor or slices.
  // A RunCount node that is not fed gives the number of earlier runs, so random ops draw anew.
  absl::StatusOr<std::vector<Gradient>> Run(const std::map<std::string, Gradient>& feeds,
                                            const std::vector<std::string>& fetches) const;

  // A gradpool.v1.Graph message. Equal graphs give equal bytes.
  absl::StatusOr<std::string> Serialize() const;
  // Checks all of it: InvalidArgument for a cycle, an unknown op, types that do not fit and so on.
  // An attribute that its op does not take is kept, and has no effect.
  static absl::StatusOr<Graph> Parse(std::string_view bytes);

  // For the library's own use.
  const NodeList& node_list() const { return *nodes_; }

 private:
  friend class TracingContext;

  std::unique_ptr<NodeList> nodes_;
  FunctionLibrary functions_;
  mutable std::atomic<int64_t> runs_ = 0;
};

// Adds each op to a graph, under a unique name. Concrete operands become constants.
class TracingContext final : public Context {
 public:
  TracingContext() = default;
  // Carries on with a copy of `graph`.
  explicit TracingContext(const Graph& graph) : graph_(graph) {}

  bool is_tracing() const override { return true; }
  FunctionLibrary& functions() override { return graph_.functions(); }
  const Graph& graph() const { return graph_; }

  // An input, to be fed.
  Value Placeholder(std::string_view name, const Type& type);

  // From a value to its name in the graph, and back.
  std::string NameOf(const Value& value);
  Value Find(std::string_view name);

  // Differentiates what is in the graph already, as after Parse, where no tape has recorded it.
  // If it throws, the graph is as it was.
  Values AddGradients(const Value& target, ValueSpan sources, GradientOptions options = {});

  // For the library's own use: what tells apart the times that a node added now will run, in one
  // run of the enclosing trace `home`, or if that is null in all. These are the iterations of the
  // loops between, and then the graph's RunCount.
  Values CountsWithin(const Context* home);

 private:
  friend class NestedTrace;

  Value Adopt(const Value& value) override;
  Values Produce(const Op& op, const OpCall& call, Types types,
                 std::string_view node_name) override;
  Value Embed(const Value& concrete);
  Endpoint EndpointOf(const Value& value);
  const Values& OutputsOf(int node);
  void ForgetNodesFrom(int first);
  const Value& Count();

  Graph graph_;
  std::vector<Values> outputs_;        // By node, made when first asked for.
  std::map<uint64_t, Value> adopted_;  // By the identity of the value from outside.
  TracingContext* outer_ = nullptr;    // Set for a branch or a loop body.
  Values captures_;                    // The values of `outer_` that it uses.
  bool is_in_loop_ = false;            // Whether it is the condition or the body of one.
  Value count_;  // Of iterations or, with no `outer_`, of runs. Made when first asked for.
};

// Makes a function by calling `body` once, on symbolic values of the given types.
Function Trace(const std::string& name, const Types& parameters,
               const std::function<Values(Context&, ValueSpan)>& body);

}  // namespace gradpool::autodiff
